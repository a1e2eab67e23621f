"""Reject a trace that leaves one of its tracers behind.

A tracer refers to its trace, and an inner trace to the outer one. So once the trace object is
gone nothing escaped, which is the usual case and costs nothing. Otherwise we look for a tracer of
that trace that the user's code can still reach. Tracers of outer traces and of other threads
belong to other lineages, and never count.
"""

import functools
import gc
import inspect
import os
import re
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from safetrain._compat import current_trace, has_ended, lineage, trace_of
from safetrain._compile.holders import find_holder
from safetrain.errors import TracerEscapeError

T = TypeVar("T")

# JAX skips an inner `jit` or `scan` body that it has traced before. Under this context it only
# reuses traces that were made under guard.
_guarded = jax.make_user_context(False)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class EscapeGuard:
    """Guards the traces of one function, and repeats its complaint while the tracer is held."""

    def __init__(self) -> None:
        self._escaped: tuple[Callable[[], Any], str] = (lambda: None), ""

    def run(self, fn: Callable[..., Any], trace: Callable[[Callable[..., Any]], T]) -> T:
        """Return `trace(watched)`, where `watched` stands in for `fn`.

        Raises:
            TracerEscapeError: A tracer outlived the trace, or `fn` used one that had.
        """
        tracer, message = self._escaped
        if _survives(lambda: tracer() is not None):
            raise TracerEscapeError(message)
        traces: list[Any] = []

        @functools.wraps(fn, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            traces.append(weakref.ref(current_trace()))
            return fn(*args, **kwargs)

        try:
            with _guarded(True):
                result = trace(watched)
        except jax.errors.UnexpectedTracerError as error:
            stale = set(map(id, _stale_tracers(error)))
            detail = _creation_line(str(error))
        else:
            stale = {id(x) for x in getattr(result, "captured", ()) if _is_stale(x)}
            if not stale:
                for ref in traces:
                    if _survives(functools.partial(_has_tracers, ref)):
                        self._reject(fn, functools.partial(_descends_from, ref))
                return result
            detail = None
        self._reject(fn, lambda x: id(x) in stale)
        raise TracerEscapeError(_message(fn, "a local variable", detail))

    def _reject(self, fn: Callable[..., Any], wanted: Callable[[Any], bool]) -> None:
        found = find_holder(wanted, getattr(fn, "static_arguments", None), fn)
        if found is not None:
            message = _message(fn, found[1], _origin(found[0]))
            self._escaped = weakref.ref(found[0]), message
            del found
            raise TracerEscapeError(message)


def _survives(exists: Callable[[], bool]) -> bool:
    """Whether something exists that is more than garbage. Young collections are the cheap ones."""
    for generation in (1, 2):
        if not exists():
            return False
        gc.collect(generation)
    return exists()


def _has_tracers(ref: Callable[[], Any]) -> bool:
    """A derivative rule keeps its trace alive, so a living trace need not mean a living tracer."""
    if ref() is None:
        return False
    kinds = [jax.core.Tracer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # Every object refers to its class.
    return any(type(x) in kinds and _descends_from(ref, x) for x in gc.get_referrers(*kinds[1:]))


def _descends_from(ref: Callable[[], Any], tracer: Any) -> bool:
    return any(trace is ref() for trace in lineage(trace_of(tracer)))


def _is_stale(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and has_ended(trace_of(value))


def _stale_tracers(error: BaseException) -> list[Any]:
    """The dead tracers in the frames that `error` passed through."""
    found: list[Any] = []
    for cause in filter(None, (error, error.__cause__)):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            for value in list(frame.f_locals.values()):
                found += filter(_is_stale, value if type(value) in (list, tuple) else [value])
    return found


def _origin(tracer: Any) -> str | None:
    """The user's line that made `tracer`. JAX tells it when a dead tracer is used."""
    try:
        jax.lax.optimization_barrier(tracer)
    except jax.errors.UnexpectedTracerError as error:
        if line := _creation_line(str(error)):
            return line
    inner = (x for x in gc.get_referents(tracer) if isinstance(x, jax.core.Tracer))
    return next(filter(None, map(_origin, inner)), None)


def _creation_line(text: str) -> str | None:
    match = re.search(r"created on line (.+?)\. *\n", text)
    return match[1] if match and _PACKAGE not in match[1] else None


def _message(fn: Callable[..., Any], holder: str, line: str | None) -> str:
    fn = inspect.unwrap(fn)
    name = getattr(fn, "__qualname__", type(fn).__name__)
    if line is None:
        code = getattr(fn, "__code__", None)
        line = f"{code.co_filename}:{code.co_firstlineno}" if code else "the call"
        line += f" (as an argument of {name} or of a function inside it)"
    return (
        f"A tracer escaped from {name}: it is held by {holder}, and was made at {line}. "
        "A tracer is a placeholder without a value, and JAX compiles only what a function "
        "returns. Return the value instead of storing it (from an inner grad with has_aux=True, "
        "from an inner scan as an output), build cached tables outside the function or with "
        "NumPy, and clear what holds this tracer."
    )
