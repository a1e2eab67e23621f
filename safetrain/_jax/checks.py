"""Try what this package assumes about JAX, once, before anything depends on it.

Most wrong assumptions would fail silently: the guard would see no tracers, or a program would be
shared across settings. The checks only trace, so they start no back end and compile nothing.
"""

import functools
import gc
import logging

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

from safetrain._jax import jaxprs, originals, rules, settings, stages, traces
from safetrain._jax.assumptions import assuming
from safetrain._jax.intercept import intercept, untransformed
from safetrain._types import Kwargs

_VECTOR = jax.ShapeDtypeStruct((2,), np.float32)


@functools.cache
def verify() -> None:
    """Raises `UnsupportedJaxError` unless the installed JAX works as we assume."""
    for what, check in _CHECKS.items():
        with (
            assuming(what),
            jax.core.eval_context(),
            jax.check_tracer_leaks(False),
            jax.debug_nans(False),
            jax.disable_jit(False),
            jax.no_tracing(False),
        ):
            check()


def _expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise ValueError(f"{found} instead of {wanted}")


def _tracers() -> None:
    seen: list[tuple[Tracer, bool]] = []

    def keep(x: Tracer) -> Tracer:
        seen.append((x, traces.is_staging()))
        return x

    def outer(x: Tracer) -> None:
        _expect(traces.trace_of(keep(x)), traces.current_trace())
        _expect(traces.may_be_dead(x), False)
        jax.jvp(keep, (x,), (x,))
        jax.vjp(keep, x)
        jax.vmap(keep)(x)
        jax.lax.map(keep, x)
        _expect(type(traces.recorded_equations(traces.current_trace())), list)

    _expect(traces.is_staging(), False)
    closed = jax.make_jaxpr(outer)(_VECTOR)
    _expect(traces.sources_of(seen[0][0]), [traces.source_of(closed)])
    top = traces.trace_of(seen[0][0])
    for tracer, staging in seen:
        descends = any(trace is top for trace in traces.lineage(traces.trace_of(tracer)))
        _expect((descends, staging, gc.is_tracked(tracer)), (True, True, True))
    _expect(traces.may_be_dead(seen[0][0]), True)


def _interception() -> None:
    def intercepted(x: Tracer) -> None:
        with intercept({jaxprs.INTEGER_POW: lambda primitive, args, params: params["y"]}):
            _expect((jax.lax.integer_pow(x, 7), untransformed()), (7, False))

    jax.make_jaxpr(intercepted)(_VECTOR)
    level = get_opaque_trace_state(convention="nnx")
    with intercept({}):
        _expect((untransformed(), get_opaque_trace_state(convention="nnx")), (True, level))


def _traced_functions() -> None:
    def outer(captured: Tracer) -> None:
        inner = originals.jit(lambda x, y: jax.lax.add(captured, y), donate_argnums=1)
        traced = inner.trace(_VECTOR, _VECTOR)
        _expect([*map(id, jaxprs.captured_tracers(traced))], [id(captured)])
        _expect(jaxprs.donated_leaves(traced), (False, True))

    jax.make_jaxpr(outer)(_VECTOR)
    table = np.ones(2, np.float32)
    closed = jax.make_jaxpr(originals.jit(lambda x: jax.lax.add(x, table)))(_VECTOR)
    inner = jaxprs.inlinable_jaxpr(closed.eqns[0].primitive, closed.eqns[0].params)
    jaxpr, consts = jaxprs.consts_as_arguments(inner or closed)
    _expect((inner is None, len(jaxpr.invars) - len(consts)), (False, 1))


def _shardings() -> None:
    sharding = jax.NamedSharding(jax.sharding.AbstractMesh((1,), ("x",)), jax.P("x"))
    given: Kwargs = {"in_shardings": (None, [sharding]), "out_shardings": {"y": None}}
    _expect(stages.shardings_of(originals.jit(lambda x, y: None, **given)), given)


def _settings() -> None:
    keys = []
    for precision in ("default", "highest", "default"):
        with jax.default_matmul_precision(precision):
            keys.append((settings.trace_settings(), settings.compiler_settings()))
    for first, other, again in zip(*keys, strict=True):
        _expect((first == other, first == again), (False, True))
    _expect(settings.is_embedded(np.zeros((), np.float32)), True)


def _rules() -> None:
    jvp, vjp = jax.custom_jvp(jax.lax.sin), jax.custom_vjp(jax.lax.sin)
    jvp.defjvps(lambda tangent, result, x: tangent)
    vjp.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    remat = jax.checkpoint(jax.lax.sin, policy=lambda *args, **params: True)
    for fn in (jvp, vjp, remat):
        eqn = jax.make_jaxpr(fn)(_VECTOR).eqns[-1]
        _expect(rules.rule_key(eqn), None)
    relu = jax.make_jaxpr(jax.nn.relu)(_VECTOR).eqns[-1]
    if rules.rule_key(relu) is None:
        logging.getLogger("safetrain").warning(
            "safetrain does not recognise the derivative rules of jax %s. Results are right, but "
            "un-jitted gradients through relu and the like will compile again and again.",
            jax.__version__,
        )


_CHECKS = {
    "a tracer leads to its trace, and that to the traces around it": _tracers,
    "an interpreter of its own is given each primitive": _interception,
    "a traced function tells what it captured and what it donates": _traced_functions,
    "a jitted function tells its shardings": _shardings,
    "it can tell when settings have changed": _settings,
    "it can tell JAX's derivative rules from yours": _rules,
}
