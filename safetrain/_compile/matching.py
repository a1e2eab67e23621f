"""Find the cache's program for a fingerprint, or make one."""

import functools
import logging
import math
import weakref
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr

from safetrain._compile.cache import CACHE, ProgramHolder
from safetrain._compile.call import settings
from safetrain._compile.convention import Convention
from safetrain._compile.fingerprint import Fingerprint, copy_for_cache
from safetrain._compile.keys import Identity, Key, array_key
from safetrain._compile.numbers.literals import Number, Pattern, Slot
from safetrain._compile.numbers.sharing import AS_TRACED, Constants, Sharing, decide
from safetrain._compile.programs import Match, Program
from safetrain._jax.jaxprs import on_host
from safetrain._jax.settings import compiler_settings

# Rough times on a CPU, in seconds. The first is what a slower use adds for each of its elements.
_AN_ELEMENT, _A_CALL, _A_COMPILE, _A_COMPILED_EQUATION = 4e-9, 4e-6, 0.03, 5e-4
_MOST_SLOWDOWN = 0.15


class Request(NamedTuple):
    """What a trace asks of the cache. It holds none of the user's Python or arrays.

    Attributes:
        structure: Equal for traces that differ at most in `numbers` and in what they captured, and
            that have the same `jit` options and JAX settings.
        inner_jaxprs: The jaxprs that `structure` names by identity.
        wants_literals: The numbers have stayed the same for so many calls that a program with them
            as literals is worth its compile.
    """

    structure: Key
    numbers: tuple[Number, ...]
    convention: Convention
    name: str
    inner_jaxprs: list[Identity]
    wants_literals: bool = False

    @classmethod
    def of(cls, found: Fingerprint, convention: Convention, name: str) -> "Request":
        structure = Key(found.structure, convention.key(), settings(), compiler_settings())
        inner_jaxprs = found.inner_jaxprs_with_consts
        return cls(structure, tuple(found.numbers), convention, name, inner_jaxprs)


def find_program(
    jaxpr: Jaxpr, request: Request, constants: Constants, holder: ProgramHolder | None
) -> tuple[Program, Match, bool]:
    """The program that computes what `jaxpr` does, its match, and whether it is yet to compile.

    The program has none of the user's Python: see `Fingerprint.has_user_code`.

    Args:
        holder: Keeps the program alive instead of the cache, unless it serves other numbers too.
    """
    constants = {i: np.asarray(on_host(x)) for i, x in constants.items()}
    contents = [(i, array_key(x)) for i, x in constants.items()]
    exact_key = Key(request.structure, request.numbers, *contents)
    with CACHE.lock:
        # If a program last served these very numbers and constants, that decision stands.
        match = CACHE.matches.get(exact_key)
        if match is not None and match.is_used_up:
            request = request._replace(wants_literals=True)
        program, is_reused = None if match is None else match.program(), True
        if match is None or program is None or request.wants_literals:
            program, match, is_reused = _match_anew(jaxpr, request, constants)
            program.last_match = CACHE.matches[exact_key] = match
        compiles = CACHE.admit(program, is_reused)
        if holder is not None:
            holder.put(program, program)
        if holder is None or _has_slots(program.pattern):
            CACHE.keep(program, is_reused)
    return program, match, compiles


def find_inner_program(jaxpr: Jaxpr, request: Request) -> Program:
    """The program for a call inside another program. It is not compiled, and keeps its literals.

    Meeting the same object again, JAX reuses its own work on it, such as its derivative.
    """
    key = request.structure, request.numbers, "inner"
    with CACHE.lock:
        program = CACHE.programs.get(key)
        if program is None:
            program = CACHE.programs[key] = _make(jaxpr, request, AS_TRACED, {})
        CACHE.keep_inner(program)
    return program


def _match_anew(
    jaxpr: Jaxpr, request: Request, constants: Constants
) -> tuple[Program, Match, bool]:
    """Decide which numbers are arguments, and say whether the program is likely to be reused."""
    offered, is_familiar = _offer_changing_numbers(request)
    sharing, slower_elements = _decide(jaxpr, request, offered, constants, is_familiar)
    key = request.structure, sharing
    program = CACHE.programs.get(key)
    # A program that keeps a changing number as a literal is unlikely to be wanted again.
    is_general = sharing.pattern == offered and _has_slots(offered)
    is_reused = CACHE.note_request(key) or is_general or program is not None
    if program is None:
        program = CACHE.programs[key] = _make(jaxpr, request, sharing, constants)
    extra_seconds, calls_left = slower_elements * _AN_ELEMENT, None
    if extra_seconds > _MOST_SLOWDOWN * _A_CALL:
        calls_left = math.ceil(_MOST_SLOWDOWN * _compile_seconds(program.jaxpr) / extra_seconds)
    return program, Match(program, calls_left), is_reused


def _has_slots(pattern: Pattern) -> bool:
    return any(type(entry) is Slot for entry in pattern)


def _offer_changing_numbers(request: Request) -> tuple[Pattern, bool]:
    """A slot for each number that has changed, and whether the structure has been met before."""
    numbers = request.numbers
    # The processes of a job may have run different things, and must compile the same program.
    may_share = CACHE.options["share_numbers"] and not jax.distributed.is_initialized()
    if request.wants_literals or not may_share:
        return numbers, False
    history, is_familiar = CACHE.history((hash(request.structure), len(numbers)), numbers)
    return history.pattern_for(numbers), is_familiar


def _decide(
    jaxpr: Jaxpr, request: Request, offered: Pattern, constants: Constants, may_be_slower: bool
) -> tuple[Sharing, int]:
    """`decide`, without the slower uses if one call of those would cost more than a compile."""
    allowing = functools.partial(decide, jaxpr, request.numbers, offered, constants)
    try:
        sharing, elements = allowing(may_be_slower)
    except Exception:  # Such as an equation of a later JAX, with operands that we do not expect.
        message = "Not sharing the numbers of %s, because safetrain failed to follow them."
        logging.getLogger("safetrain").warning(message, request.name, exc_info=True)
        return Sharing(request.numbers), 0
    if elements * _AN_ELEMENT > _compile_seconds(jaxpr):
        return allowing(False)
    return sharing, elements


def _compile_seconds(jaxpr: Jaxpr) -> float:
    return _A_COMPILE + _A_COMPILED_EQUATION * len(jaxpr.eqns)


def _make(jaxpr: Jaxpr, request: Request, sharing: Sharing, constants: Constants) -> Program:
    program = Program(copy_for_cache(jaxpr), request.convention, request.name, sharing, constants)
    program_ref = weakref.ref(program)

    def stop_keeping(_: object) -> None:
        if (unreachable := program_ref()) is not None:
            CACHE.stop_keeping(unreachable)

    # Once an inner jaxpr that the key names has died, nothing can ask for this program.
    living = filter(None, (inner.get() for inner in request.inner_jaxprs))
    program.watchers = [weakref.ref(inner, stop_keeping) for inner in living]
    return program
