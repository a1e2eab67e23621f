"""The few facts about traces that JAX has no public call for."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.core as jex
from jax.core import Trace, Tracer

from safetrain._jax.assumptions import assuming

with assuming("it can ask for the current trace"), jax.core.eval_context():
    EVAL_TRACE: Trace = jex.find_top_trace(())


def current_trace() -> Trace:
    """The innermost transformation of this thread, or `EVAL_TRACE`."""
    return jex.find_top_trace(())


def lineage(trace: Trace | None) -> Iterator[Trace]:
    """`trace` and the traces that enclose it, innermost first.

    It can stop short: JAX traces the body of a custom derivative or a `shard_map` without a parent.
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
    return trace is not EVAL_TRACE and any(map(_stages, lineage(trace)))


def staging_depth() -> int:
    """How many programs and bodies of control flow are being recorded, one inside the other."""
    return sum(map(_stages, lineage(current_trace())))


def may_be_dead(value: Any) -> bool:
    """Whether `value` is a tracer whose trace has ended, as far as can be seen from here.

    JAX leaves ended `jit` traces unmarked and `lineage` can stop short, so this can be true of a
    living tracer. Use it only to explain an error that JAX has raised.
    """
    trace = trace_of(value) if isinstance(value, Tracer) else None
    if trace is None:
        return False
    return not trace.is_valid() or (_stages(trace) and trace not in lineage(current_trace()))


def sources_of(tracer: Tracer) -> list[str]:
    """The functions that were being recorded when `tracer` was made, as `source_of` names them."""
    recording = filter(_stages, lineage(trace_of(tracer)))
    return [trace.frame.debug_info.func_src_info for trace in recording]  # type: ignore[attr-defined]


def source_of(jaxpr: Any) -> str:
    """Such as `cell at model.py:12`. A derivative of `jaxpr` has the same."""
    return str(jaxpr.jaxpr.debug_info.func_src_info)


def _stages(trace: Trace) -> bool:
    return type(trace).__name__ == "DynamicJaxprTrace"
