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
from safetrain._compile.numbers.literals import Number, Pattern, Slot, slot_for_each_value
from safetrain._compile.numbers.sharing import AS_TRACED, Constants, Sharing, decide
from safetrain._compile.programs import Match, Program
from safetrain._jax.jaxprs import all_equations, on_host
from safetrain._jax.settings import compiler_settings

# Rough times on a CPU, in seconds. The first is what a slower use adds for each of its elements.
_AN_ELEMENT, _A_CALL, _A_COMPILE, _A_COMPILED_EQUATION = 4e-9, 4e-6, 0.03, 5e-4
_MOST_SLOWDOWN = 0.15
_FREE_ELEMENTS = _MOST_SLOWDOWN * _A_CALL / _AN_ELEMENT  # A slower use of so few is not noticed.
_SHAPES_OF_A_SWEEP = 32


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
    changing = _changing_numbers(jaxpr, request)
    if CACHE.options["share_numbers"] == "always":
        # Nothing that ran before has a say, and no later call moves to another program.
        offered = slot_for_each_value(request.numbers)
        sharing, slower_elements = _decide(jaxpr, request, offered, constants, _FREE_ELEMENTS)[0], 0
    else:
        allowed = _compile_seconds(jaxpr) / _AN_ELEMENT if changing.is_familiar else 0
        sharing, slower_elements = _decide(jaxpr, request, changing.pattern, constants, allowed)
    key = request.structure, sharing
    program = CACHE.programs.get(key)
    is_reused = CACHE.note_request(key) or program is not None or changing.will_reuse(sharing)
    if program is None:
        program = CACHE.programs[key] = _make(jaxpr, request, sharing, constants)
    calls_left = None
    if slower_elements > _FREE_ELEMENTS:
        extra_seconds = slower_elements * _AN_ELEMENT
        calls_left = math.ceil(_MOST_SLOWDOWN * _compile_seconds(program.jaxpr) / extra_seconds)
    return program, Match(program, calls_left), is_reused


def _has_slots(pattern: Pattern) -> bool:
    return any(type(entry) is Slot for entry in pattern)


class _Changing(NamedTuple):
    """What the cache's history says of a request.

    Attributes:
        pattern: Has a slot for each number that has been seen to change.
        is_familiar: The structure has been met before, at this very shape.
        may_recur: It has, or the function has had so few shapes that they may be a sweep's.
    """

    pattern: Pattern
    is_familiar: bool = False
    may_recur: bool = False

    def will_reuse(self, sharing: Sharing) -> bool:
        """Whether the next trial will want this program, as it takes all that has changed."""
        pairs = zip(self.pattern, sharing.pattern, strict=True)
        is_taken = [type(decided) is Slot for changed, decided in pairs if type(changed) is Slot]
        return self.may_recur and bool(is_taken) and all(is_taken)


def _changing_numbers(jaxpr: Jaxpr, request: Request) -> _Changing:
    numbers, mode = request.numbers, CACHE.options["share_numbers"]
    # The processes of a job may have run different things, and must compile the same program.
    if request.wants_literals or not mode or (mode is True and jax.distributed.is_initialized()):
        return _Changing(numbers)
    primitives = tuple(eqn.primitive for eqn in all_equations(jaxpr))
    at_any_shape = hash((request.name, primitives, *(number.dtype for number in numbers)))
    history, is_familiar = CACHE.history(hash(request.structure), at_any_shape, numbers)
    may_recur = is_familiar or history.num_shapes <= _SHAPES_OF_A_SWEEP
    return _Changing(history.pattern_for(numbers), is_familiar, may_recur)


def _decide(
    jaxpr: Jaxpr, request: Request, offered: Pattern, constants: Constants, slower_elements: float
) -> tuple[Sharing, int]:
    """`decide`, with no slower use of more elements than these, nor all of more than a compile."""
    allowing = functools.partial(decide, jaxpr, request.numbers, offered, constants)
    try:
        sharing, elements = allowing(slower_elements)
    except Exception:  # Such as an equation of a later JAX, with operands that we do not expect.
        message = "Not sharing the numbers of %s, because safetrain failed to follow them."
        logging.getLogger("safetrain").warning(message, request.name, exc_info=True)
        return Sharing(request.numbers), 0
    if elements * _AN_ELEMENT > _compile_seconds(jaxpr):
        return allowing(0)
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
