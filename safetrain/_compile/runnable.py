"""What can run: a program, with the arguments that one trace gives it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from jax.extend.core import Jaxpr

from safetrain._compile.call import Miss
from safetrain._compile.callbacks import Callbacks
from safetrain._compile.captured import CapturedArray
from safetrain._compile.matching import Request
from safetrain._compile.numbers.lifting import with_literals
from safetrain._compile.numbers.literals import Slot
from safetrain._compile.programs import USED_LATELY, Executable, Match, Program
from safetrain._jax.intercept import untransformed
from safetrain._jax.traces import is_staging
from safetrain._types import Function, PyTree

_UNCOUNTED = Executable()


@dataclasses.dataclass(frozen=True, slots=True)
class Runnable:
    """All that a repeated call touches.

    Attributes:
        call: Takes the caller's arguments, and raises `Miss` unless they have the right signature.
        executable: What `call` runs, if the function owns that. Each call raises its rank.
        call_on_leaves: For arguments with custom nodes, `call` without its check of their tree.
        run_program: `call` in the program's own convention. None if no program of ours is called.
    """

    call: Function
    executable: Executable = _UNCOUNTED
    call_on_leaves: Function | None = None
    run_program: Function | None = None


def miss(*args: object, **kwargs: object) -> NoReturn:
    raise Miss


NOT_READY = Runnable(miss)
"""Sends every call to the dispatcher's slow path."""


class Countdown(NamedTuple):
    """For a program that literals would make faster. `match` counts the calls that are left, and
    then `request` asks the cache for a program with literals.
    """

    match: Match
    request: Request


@dataclasses.dataclass(frozen=True)
class BoundProgram:
    """A program, and what one trace passes to it before its captured arrays.

    Attributes:
        get: Returns the program, or None once nothing keeps it alive.
        owned: The program, if the function keeps it alive.
        literals: The trace's own value for each number that the program takes as an argument.
        first_arguments: Those numbers, in a vector for each dtype. With `callbacks`, then the
            ticket: an integer by which the running program finds them.
    """

    get: Callable[[], Program | None]
    owned: Program | None
    literals: Mapping[Slot, object] = dataclasses.field(default_factory=dict)
    first_arguments: Sequence[CapturedArray] = ()
    callbacks: Callbacks | None = None
    countdown: Countdown | None = None

    def traced_jaxpr(self, program: Program) -> Jaxpr:
        """The jaxpr of `program`, with the numbers of this trace as its literals."""
        return with_literals(program.jaxpr, program.pattern, self.literals)

    def function(
        self, captured: Sequence[CapturedArray], program_omits_user_code: bool
    ) -> Function:
        """The program as a function of a call's arguments. Each layer costs time in every call."""
        run = self.owned.jitted if self.owned else functools.partial(_run_if_alive, self.get)
        if first := (*self.first_arguments, *captured):
            run = functools.partial(run, *first)
        if self.countdown is not None:
            run = functools.partial(self.countdown.match.counting, run)
        if self.callbacks is not None:
            run = functools.partial(self.callbacks.during, run)
        if program_omits_user_code:
            return functools.partial(_run_untransformed, run)
        return functools.partial(_run_unless_staging, run) if self.first_arguments else run


def _run_if_alive(get: Callable[[], Program | None], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    program = get()
    if program is None:
        raise Miss
    program.rank = USED_LATELY
    return program.jitted(*args, **kwargs)


def _run_untransformed(run: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    if not untransformed():
        raise Miss
    return run(*args, **kwargs) if kwargs else run(*args)


def _run_unless_staging(run: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    if is_staging():
        raise Miss
    return run(*args, **kwargs) if kwargs else run(*args)
