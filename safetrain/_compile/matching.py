"""Find the program that serves a trace, or make one."""

import functools
import logging
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import Jaxpr

from safetrain._compile import cache
from safetrain._compile.convention import Convention
from safetrain._compile.fingerprint import Fingerprint, copy_for_cache
from safetrain._compile.keys import Identity, Key, array_key
from safetrain._compile.numbers import Number, Pattern, Slot
from safetrain._compile.programs import Program
from safetrain._compile.sharing import AS_TRACED, Constants, Sharing, decide
from safetrain._compile.signature import Miss, settings
from safetrain._jax.jaxprs import on_host
from safetrain._jax.settings import compiler_settings

T = TypeVar("T")

# Rough times on a CPU, in seconds. The first is what a slower use adds for each of its elements.
_AN_ELEMENT, _A_CALL, _A_COMPILE, _A_COMPILED_EQUATION = 4e-9, 4e-6, 0.03, 5e-4
_MOST_SLOWDOWN = 0.15


class Request(NamedTuple):
    """A trace that needs a program. It holds none of the user's Python or arrays.

    Attributes:
        structure: Equal for traces that differ at most in `numbers` and in what they captured.
        inner_jaxprs: Those that `structure` names by identity.
        is_steady: Its numbers have stayed the same for so many calls that they are worth a compile.
    """

    structure: Key
    numbers: tuple[Number, ...]
    convention: Convention
    name: str
    inner_jaxprs: list[Identity]
    is_steady: bool = False

    @classmethod
    def of(cls, found: Fingerprint, convention: Convention, name: str) -> "Request":
        structure = Key(found.structure, convention.key(), settings(), compiler_settings())
        inner_jaxprs = found.inner_jaxprs_with_consts
        return cls(structure, tuple(found.numbers), convention, name, inner_jaxprs)


class Match:
    """A program, for one set of numbers.

    Attributes:
        calls_left: If arguments make the program slower than literals would, how many more calls
            can be made before that has cost a noticeable part of the compile that it saved.
    """

    def __init__(self, program: Program, slower_elements: int) -> None:
        self.program = weakref.ref(program)
        extra, allowance = slower_elements * _AN_ELEMENT, _compile_seconds(program.jaxpr)
        is_slower = extra > _MOST_SLOWDOWN * _A_CALL
        self.calls_left = math.ceil(_MOST_SLOWDOWN * allowance / extra) if is_slower else None

    @property
    def is_used_up(self) -> bool:
        return self.calls_left is not None and self.calls_left <= 0

    def counting(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Make one of the calls that are left, or raise `Miss`."""
        if self.calls_left is None or self.calls_left <= 0:
            raise Miss
        self.calls_left -= 1
        return call(*args, **kwargs)


def to_run(
    jaxpr: Jaxpr, request: Request, constants: Constants, holder: cache.Holder | None
) -> tuple[Program, Match]:
    """The program that computes what `jaxpr` does, made if there is none.

    It has none of the user's Python: see `Fingerprint.has_user_code`.

    Args:
        holder: Keeps it in the cache's place, unless it serves other numbers too.
    """
    constants = {i: np.asarray(on_host(x)) for i, x in constants.items()}
    contents = [(i, array_key(x)) for i, x in constants.items()]
    values = Key(request.structure, request.numbers, *contents)
    with cache.lock:
        match = cache.matches.get(values)
        program, came_back = None if match is None else match.program(), True
        is_steady = request.is_steady or bool(match and match.is_used_up)
        if match is None or program is None or is_steady:
            offered, is_familiar = (request.numbers, False) if is_steady else _recall(request)
            sharing, slower_elements = _decide(jaxpr, request, offered, constants, is_familiar)
            key = request.structure, sharing
            program = cache.programs.get(key)
            # A program that keeps a changing number as a literal is unlikely to be wanted again.
            is_general = sharing.pattern == offered and _has_slots(offered)
            came_back = cache.has_met(key) or is_general or program is not None
            if program is None:
                program = cache.programs[key] = _make(jaxpr, request, sharing, constants)
            match = program.last_match = cache.matches[values] = Match(program, slower_elements)
        cache.count(program, came_back)
        if holder is not None:
            holder.hold(program, program)
        if holder is None or _has_slots(program.pattern):
            cache.keep(program, came_back)
    return program, match


def to_stage(jaxpr: Jaxpr, request: Request) -> Program:
    """As `to_run`, for a call inside another program. It is not compiled, and keeps its literals.

    Meeting the same object again, JAX reuses its own work on it, such as its derivative.
    """
    key = request.structure, request.numbers, "part"
    with cache.lock:
        program = cache.programs.get(key)
        if program is None:
            program = cache.programs[key] = _make(jaxpr, request, AS_TRACED, {})
        cache.keep_part(program)
    return program


def _has_slots(pattern: Pattern) -> bool:
    return any(type(entry) is Slot for entry in pattern)


def _recall(request: Request) -> tuple[Pattern, bool]:
    """A slot for each number that has changed, and whether the structure has been met before."""
    numbers = request.numbers
    # Processes that ran other things before must still compile the same program.
    if not cache.options.share_numbers or jax.distributed.is_initialized():
        return numbers, False
    history, is_familiar = cache.history((hash(request.structure), len(numbers)), numbers)
    return history.pattern_for(numbers), is_familiar


def _decide(
    jaxpr: Jaxpr, request: Request, offered: Pattern, constants: Constants, may_be_slower: bool
) -> tuple[Sharing, int]:
    allowing = functools.partial(decide, jaxpr, request.numbers, offered, constants)
    try:
        sharing, elements = allowing(may_be_slower)
    except Exception:  # Such as an equation of a later JAX, with operands that we do not expect.
        message = "Not sharing the numbers of %s, because safetrain failed to follow them."
        logging.getLogger("safetrain").warning(message, request.name, exc_info=True)
        return Sharing(request.numbers), 0
    if elements and elements * _AN_ELEMENT > _compile_seconds(jaxpr):  # Even one call is too many.
        return allowing(False)
    return sharing, elements


def _compile_seconds(jaxpr: Jaxpr) -> float:
    return _A_COMPILE + _A_COMPILED_EQUATION * len(jaxpr.eqns)


def _make(jaxpr: Jaxpr, request: Request, sharing: Sharing, constants: Constants) -> Program:
    program = Program(copy_for_cache(jaxpr), request.convention, request.name, sharing, constants)
    # Once an inner jaxpr that the key names has died, nothing can ask for this program.
    ref = weakref.ref(program)
    living = filter(None, (inner.get() for inner in request.inner_jaxprs))
    program.watchers = [weakref.ref(inner, lambda _: cache.evict(ref())) for inner in living]
    return program
