"""Every difference between JAX versions, and the few facts about traces that JAX has no call for.

`tests/test_compat.py` checks each of these against the installed JAX.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core as jex

JAXPR_TYPES = (jex.Jaxpr, jex.ClosedJaxpr)

with jax.core.eval_context():
    EVAL_TRACE: Any = jex.find_top_trace(())


def current_trace() -> Any:
    """The innermost transformation of this thread, or `EVAL_TRACE`."""
    return jex.find_top_trace(())


def lineage(trace: Any) -> Iterator[Any]:
    """`trace` and the traces that enclose it, innermost first."""
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def trace_of(tracer: Any) -> Any:
    """The trace that made `tracer`."""
    return getattr(tracer, "_trace", None)  # Another thread may still be building it.


def is_staging() -> bool:
    """Whether operations are being recorded into a program (`jit`, `scan`) rather than run."""
    trace = jex.find_top_trace(())
    return trace is not EVAL_TRACE and any(map(_stages, lineage(trace)))


def has_ended(trace: Any) -> bool:
    """Whether the tracers of `trace` are dead here. JAX leaves ended `jit` traces unmarked."""
    return not trace.is_valid() or (_stages(trace) and trace not in lineage(current_trace()))


def _stages(trace: Any) -> bool:
    return type(trace).__name__ == "DynamicJaxprTrace"


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr of either kind, as its equations' owner and the values that it captured."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def with_equations(jaxpr: Any, eqns: list[Any]) -> Any:
    """A copy of `jaxpr`, of the same kind and with the same captured values."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    if inner is jaxpr:
        return jaxpr.replace(eqns=eqns)
    return jex.ClosedJaxpr(inner.replace(eqns=eqns), jaxpr.consts)


def map_inner_jaxprs(fn: Callable[[Any], Any], params: dict[str, Any]) -> dict[str, Any]:
    """An equation's parameters, with `fn` applied to each jaxpr among them."""

    def convert(value: Any) -> Any:
        if isinstance(value, tuple) and any(isinstance(item, JAXPR_TYPES) for item in value):
            return getattr(type(value), "_make", tuple)(map(convert, value))
        return fn(value) if isinstance(value, JAXPR_TYPES) else value

    return {name: convert(value) for name, value in params.items()}


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """The equations of `jaxpr` and of every jaxpr inside it."""
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        yield eqn
        for inner in jex.jaxprs_in_params(eqn.params):
            yield from all_equations(inner)


def without_consts(closed: Any) -> Any:
    """A jaxpr that takes the values that `closed` captured as its first arguments."""
    jaxpr = closed.jaxpr
    invars = [*jaxpr.constvars, *jaxpr.invars]
    info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    return jex.Jaxpr([], invars, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info, jaxpr.is_high)
