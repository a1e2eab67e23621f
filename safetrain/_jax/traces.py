"""The few facts about traces that JAX has no public call for."""

import contextlib
from collections.abc import Iterator

import jax
import jax.extend.core as jex
from jax.core import Trace, Tracer

from safetrain._jax.assumptions import assuming
from safetrain._jax.jaxprs import AnyJaxpr, open_jaxpr

with assuming("it can ask for the current trace"), jax.core.eval_context():
    EVAL_TRACE: Trace = jex.find_top_trace(())


def current_trace() -> Trace:
    """The innermost transformation of this thread, or `EVAL_TRACE`."""
    return jex.find_top_trace(())


def lineage(trace: Trace | None) -> Iterator[Trace]:
    """`trace` and the traces that enclose it, innermost first.

    The list can stop short: the body of a custom derivative or a `shard_map` has no parent trace.
    """
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def trace_of(tracer: Tracer) -> Trace | None:
    """The trace that made `tracer`, or None while another thread is still building it."""
    return getattr(tracer, "_trace", None)


def is_staging() -> bool:
    """Whether operations are being recorded into a program (`jit`, `scan`) rather than run."""
    trace = jex.find_top_trace(())
    return trace is not EVAL_TRACE and any(map(_is_recording, lineage(trace)))


def staging_depth() -> int:
    """How many programs and bodies of control flow are being recorded, one inside the other."""
    return sum(map(_is_recording, lineage(current_trace())))


@contextlib.contextmanager
def freed_on_error(outer: Trace) -> Iterator[None]:
    """For the body of a function that JAX records: drop the equations if an exception leaves.

    JAX drops only those of a trace that returns, and so keeps for good the arrays that any other
    has captured. `Trace.invalidate` does too much: a constant that the user has cached in the
    trace would no longer be readable.

    Args:
        outer: The trace that called `jit` or `scan`, which goes on. Under `jax.disable_jit` the
            body runs directly in it.
    """
    try:
        yield
    except BaseException:
        if (trace := current_trace()) is not outer and _is_recording(trace):
            recorded_equations(trace).clear()
        raise


def recorded_equations(trace: Trace) -> list[object]:
    """The list to which a trace that is being recorded adds each equation."""
    return trace.frame.tracing_eqns  # type: ignore[attr-defined]


def may_be_dead(value: object) -> bool:
    """Whether `value` is a tracer whose trace has ended, as far as can be seen from here.

    JAX leaves ended `jit` traces unmarked and `lineage` can stop short, so this can be true of a
    living tracer. Use it only to explain an error that JAX has raised.
    """
    trace = trace_of(value) if isinstance(value, Tracer) else None
    if trace is None:
        return False
    return not trace.is_valid() or (_is_recording(trace) and trace not in lineage(current_trace()))


def sources_of(tracer: Tracer) -> list[str]:
    """The functions that were being recorded when `tracer` was made, as `source_of` names them."""
    recording = filter(_is_recording, lineage(trace_of(tracer)))
    return [trace.frame.debug_info.func_src_info for trace in recording]  # type: ignore[attr-defined]


def source_of(jaxpr: AnyJaxpr) -> str:
    """The function behind `jaxpr`, or behind what it differentiates, as `cell at model.py:12`."""
    return str(open_jaxpr(jaxpr)[0].debug_info.func_src_info)


def _is_recording(trace: Trace) -> bool:
    return type(trace).__name__ == "DynamicJaxprTrace"
