"""Reject a trace that leaves one of its tracers behind.

A tracer refers to its trace, and an inner trace to the outer one. So once the trace object is
gone nothing escaped, which is the usual case and costs nothing. Otherwise we look for a tracer of
that trace that the user's code can still reach. Tracers of outer traces and of other threads
belong to other lineages, and never count. Whether a tracer that the function only reads is dead is
left to JAX to say.
"""

import contextlib
import gc
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import jax
from jax.core import Trace, Tracer

from safetrain._guard import census
from safetrain._guard.holders import Reach, find_holder
from safetrain._guard.wrapping import named_like
from safetrain._jax.errors import line_that_made_the_tracer
from safetrain._jax.traces import current_trace, lineage, may_be_dead, trace_of
from safetrain._types import Function
from safetrain._whose import PACKAGE
from safetrain.errors import TracerEscapeError

T = TypeVar("T")

# A tracer that JAX holds starts a search too, so no part of that may grow with the user's data.
_REACH = Reach(ends=1000, most=500_000)
_MOST_BLOCKS_TO_COLLECT = 2_000_000

# JAX skips an inner `jit` or `scan` body that it has traced before. Under this context it only
# reuses traces that were made under guard.
_guarded = jax.make_user_context(False)


def unguarded() -> contextlib.AbstractContextManager[object]:
    """Hide an enclosing guard from JAX's caches, for a function that has a guard of its own."""
    return _guarded(False)


class EscapedTracerUsedError(TracerEscapeError, jax.errors.UnexpectedTracerError):
    """JAX's error, with the tracer's holder named. Code that catches JAX's still catches it."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)


class Watch:
    """Follows the traces of one function.

    Args:
        around: Makes a context for the function to run in.

    Attributes:
        function: To be traced in place of `fn`.
    """

    def __init__(
        self,
        fn: Function,
        around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        traces = self._traces = list[weakref.ref[Trace]]()

        @named_like(fn)
        def watched(*args: object, **kwargs: object) -> object:
            traces.append(weakref.ref(current_trace()))
            with around():
                return fn(*args, **kwargs)

        self.function = watched

    def has_tracers(self) -> bool:
        """Whether a tracer is left of a trace that ran under `census.watching`.

        A derivative rule keeps its trace alive, so a living trace need not mean a living tracer.
        """
        is_alive = any(ref() is not None for ref in self._traces)
        return is_alive and any(map(self.made, census.living_tracers()))

    def has_survivors(self) -> bool:
        """`has_tracers`, after collecting what is cheap to collect. JAX may be what holds them."""
        for generation in (1, 2):
            if not self.has_tracers():
                return False
            if generation == 1 or sys.getallocatedblocks() < _MOST_BLOCKS_TO_COLLECT:
                gc.collect(generation)
        return self.has_tracers()

    def made(self, tracer: Tracer) -> bool:
        return any(_descends_from(ref, tracer) for ref in self._traces)


class EscapeGuard:
    """Guards the traces of one function, and repeats its complaint while the tracer is held."""

    def __init__(self) -> None:
        self._escaped: tuple[weakref.ref[Tracer], TracerEscapeError] | None = None

    def run(self, fn: Function, trace: Callable[[Function], T]) -> T:
        """Return `trace(watched)`, where `watched` stands in for `fn`.

        Raises:
            TracerEscapeError: A tracer outlived the trace, or `fn` used one that had.
        """
        self.complain_again()
        watch = Watch(fn, lambda: _guarded(True))
        with census.watching():
            try:
                result = trace(watch.function)
            except jax.errors.UnexpectedTracerError as error:
                self.explain(fn, error)
            if watch.has_survivors():
                self._reject(fn, watch.made, TracerEscapeError, _REACH)
        return result

    def explain(self, fn: Function, error: Exception, captured: Sequence[object] = ()) -> NoReturn:
        """Raise `error` again, saying what holds the dead tracer that `fn` used."""
        if isinstance(error, TracerEscapeError):
            raise error
        dead = set(map(id, [*filter(may_be_dead, captured), *_dead_tracers(error)]))
        self._reject(fn, lambda tracer: id(tracer) in dead, EscapedTracerUsedError, Reach())
        message = _message(fn, "a local variable", _creation_line(error))
        raise EscapedTracerUsedError(message) from None

    def _reject(
        self,
        fn: Function,
        wanted: Callable[[Tracer], bool],
        kind: type[TracerEscapeError],
        reach: Reach,
    ) -> None:
        if found := find_escape(fn, lambda chain: wanted(chain[-1]), reach):
            self.complain(*found, kind)

    def complain(
        self, tracer: weakref.ref[Tracer], message: str, kind: type[TracerEscapeError]
    ) -> NoReturn:
        self._escaped = tracer, kind(message)
        raise kind(message) from None

    def complain_again(self) -> None:
        """Raise the last complaint again, if its tracer is still held."""
        if self._escaped is not None and self._escaped[0]() is not None:
            tracer, error = self._escaped
            gc.collect()
            if tracer() is not None:
                raise type(error)(*error.args)


def find_escape(
    fn: Function, wanted: Callable[[list[Any]], bool], reach: Reach
) -> tuple[weakref.ref[Tracer], str] | None:
    """A weak reference to a tracer that `find_holder` finds, and what to tell the user."""
    found = find_holder(wanted, reach, getattr(fn, "static_arguments", None), fn)
    return found and (weakref.ref(found[0]), _message(fn, found[1], origin(found[0])))


def _descends_from(ref: weakref.ref[Trace], tracer: Tracer) -> bool:
    return any(trace is ref() for trace in lineage(trace_of(tracer)))


def _dead_tracers(error: BaseException) -> list[Tracer]:
    """The dead tracers in the frames that `error` passed through."""
    found: list[Tracer] = []
    for cause in filter(None, (error, error.__cause__)):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            for value in list(frame.f_locals.values()):
                found += filter(may_be_dead, value if type(value) in (list, tuple) else [value])
    return found


def origin(tracer: Tracer) -> str | None:
    """The user's line that made `tracer`. JAX tells it when a dead tracer is used."""
    try:
        jax.lax.optimization_barrier(tracer)
    except jax.errors.UnexpectedTracerError as error:
        if line := _creation_line(error):
            return line
    inner = (x for x in gc.get_referents(tracer) if isinstance(x, Tracer))
    return next(filter(None, map(origin, inner)), None)


def _creation_line(error: Exception) -> str | None:
    line = line_that_made_the_tracer(error)
    return None if line is None or PACKAGE in line else line


def _message(fn: Function, holder: str, line: str | None) -> str:
    fn = inspect.unwrap(fn)
    name = getattr(fn, "__qualname__", type(fn).__name__)
    if line is None:
        code = getattr(fn, "__code__", None)
        line = f"{code.co_filename}:{code.co_firstlineno}" if code else "the call"
        line += f" (as an argument of {name} or of a function inside it)"
    return escape_message(name, holder, line)


def escape_message(name: str, holder: str, line: str) -> str:
    return (
        f"A tracer escaped from {name}: it is held by {holder}, and was made at {line}. "
        "A tracer is a placeholder without a value, and JAX compiles only what a function "
        "returns. Return the value instead of storing it (from an inner grad with has_aux=True, "
        "from an inner scan as an output), build cached tables outside the function or with "
        "NumPy, and clear what holds this tracer."
    )
