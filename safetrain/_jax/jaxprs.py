"""Read and rebuild jaxprs, in the same way on every supported JAX.

Before jax 0.12 a `ClosedJaxpr` holds a `Jaxpr` and its constants. Since then they are one class.
"""

import collections
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.extend.core as jex
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import partial_eval

from safetrain._jax.assumptions import assuming

with assuming("jax.extend.core has the jaxpr types and the primitives that it had"):
    JAXPR_TYPES = (Jaxpr, jex.ClosedJaxpr)
    JIT = jex.primitives.jit_p
    CUSTOM_JVP = jex.primitives.custom_jvp_call_p
    CUSTOM_VJP = jex.primitives.custom_vjp_call_p
    CONTROL_FLOW = (jex.primitives.cond_p, jex.primitives.scan_p, jex.primitives.while_p)
    REMAT = jex.primitives.remat_p
    INTEGER_POW = jex.primitives.integer_pow_p
    DIV = jex.primitives.div_p
    CONVERT = jex.primitives.convert_element_type_p
    NOT_EQUAL = jex.primitives.ne_p
    SELECT = jex.primitives.select_n_p
    CONVOLUTION = jex.primitives.conv_general_dilated_p

AnyJaxpr: TypeAlias = "Jaxpr | jex.ClosedJaxpr"

NO_MESH = jax.sharding.AbstractMesh((), ())
_HOST_EFFECTS = ("DebugEffect", "OrderedDebugEffect", "IOEffect", "OrderedIOEffect")


def open_jaxpr(jaxpr: AnyJaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr of either class, as the owner of its equations and its constants."""
    inner: Any = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, list(getattr(jaxpr, "consts", ()))


def replaced(jaxpr: AnyJaxpr, consts: Sequence[Any] | None = None, **fields: Any) -> Any:
    """A copy of `jaxpr`, of the same class, with other `eqns`, `outvars` or constants."""
    inner, old_consts = open_jaxpr(jaxpr)
    inner = inner.replace(**fields)
    if not isinstance(jaxpr, jex.ClosedJaxpr):
        return inner
    return jex.ClosedJaxpr(inner, old_consts if consts is None else consts)


def with_first_inputs(jaxpr: AnyJaxpr, first: Sequence[jex.Var], **fields: Any) -> Any:
    """As `replaced`, with more inputs before its own."""
    inner = open_jaxpr(jaxpr)[0]
    info = inner.debug_info._replace(arg_names=None)
    return replaced(jaxpr, invars=[*first, *inner.invars], debug_info=info, **fields)


def inner_jaxprs(params: dict[str, Any]) -> list[AnyJaxpr]:
    """The jaxprs among an equation's parameters, in the order of `map_inner_jaxprs`."""
    found: list[AnyJaxpr] = []
    for name in sorted(params):
        items = params[name] if isinstance(params[name], tuple) else [params[name]]
        found += [item for item in items if isinstance(item, JAXPR_TYPES)]
    return found


def map_inner_jaxprs(fn: Callable[[AnyJaxpr], AnyJaxpr], params: dict[str, Any]) -> dict[str, Any]:
    """An equation's parameters, with `fn` applied to each jaxpr among them."""

    def convert(value: Any) -> Any:
        if isinstance(value, tuple) and any(isinstance(item, JAXPR_TYPES) for item in value):
            return getattr(type(value), "_make", tuple)([_if_jaxpr(fn, item) for item in value])
        return _if_jaxpr(fn, value)

    return params | {name: convert(params[name]) for name in sorted(params)}


def with_inner_jaxprs(params: dict[str, Any], inner: Sequence[AnyJaxpr]) -> dict[str, Any]:
    """An equation's parameters, with `inner` in place of its `inner_jaxprs`."""
    remaining = iter(inner)
    return map_inner_jaxprs(lambda _: next(remaining), params)


def _if_jaxpr(fn: Callable[[AnyJaxpr], AnyJaxpr], value: Any) -> Any:
    return fn(value) if isinstance(value, JAXPR_TYPES) else value


def all_equations(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    """The equations of `jaxpr` and of every jaxpr inside it."""
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        yield eqn
        for inner in jex.jaxprs_in_params(eqn.params):
            yield from all_equations(inner)


def consts_as_arguments(closed: AnyJaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr that takes the constants of `closed` as its first arguments, and those constants."""
    jaxpr, consts = open_jaxpr(closed)
    invars = [*jaxpr.constvars, *jaxpr.invars]
    info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    return Jaxpr([], invars, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info, jaxpr.is_high), consts


def taking_consts(closed: AnyJaxpr, first: Sequence[jex.Var]) -> AnyJaxpr:
    """`closed` without constants. Before its inputs it takes `first`, with their variables."""
    jaxpr = consts_as_arguments(closed)[0]
    return jex.ClosedJaxpr(jaxpr.replace(invars=[*first, *open_jaxpr(closed)[0].invars]), [])


def used_inputs(closed: AnyJaxpr) -> list[bool]:
    """For each argument, whether a result or an effect may depend on it."""
    jaxpr, consts = consts_as_arguments(closed)
    return list(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][len(consts) :])


def swap_consts(closed: AnyJaxpr, new_by_id: dict[int, Any]) -> None:
    """Give `closed`, which must be ours alone, equal constants in place of its own."""
    consts: Any = getattr(closed, "consts", [])
    consts[:] = [new_by_id.get(id(const), const) for const in consts]


def captured_tracers(traced: jax.stages.Traced) -> list[Any]:
    """What `jit` made leading arguments of, which it does to all constants if one is a tracer."""
    return list(traced._consts)


def donated_leaves(traced: jax.stages.Traced) -> tuple[bool, ...]:
    """Which leaves of the arguments JAX donates. `args_info` would unflatten the user's nodes."""
    return tuple(traced._params["donated_invars"][len(traced._consts) :])


def has_unusable_donation(traced: jax.stages.Traced) -> bool:
    """Whether a donated leaf may be left without a result of its size to take its buffer."""
    donated = donated_leaves(traced)
    if not any(donated):
        return False
    body = open_jaxpr(traced.jaxpr)[0]
    given = itertools.compress(body.invars[len(body.invars) - len(donated) :], donated)
    inputs, results = (
        collections.Counter(getattr(atom.aval, "size", None) for atom in atoms)
        for atoms in (given, body.outvars)
    )
    return bool(inputs - results)


def being_compiled() -> "AnyJaxpr | None":
    """For a listener to JAX's compile event, which names no jaxpr: that of a jitted call."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_pjit_call_impl_python":
            return frame.f_locals.get("jaxpr")
    return None


def inlinable_jaxpr(primitive: jex.Primitive, params: dict[str, Any]) -> Jaxpr | None:
    """The body of an inner `jit` that says nothing about shardings."""
    if primitive is not JIT:
        return None
    shardings = *params["in_shardings"], *params["out_shardings"]
    return None if any(isinstance(s, jax.sharding.Sharding) for s in shardings) else params["jaxpr"]


def is_power(jaxpr: AnyJaxpr) -> bool:
    """Whether `jaxpr` raises its first argument to its second, as that of `jnp.power` does."""
    body = open_jaxpr(jaxpr)[0]
    return any(
        eqn.primitive is jex.primitives.pow_p
        and (list(eqn.invars), list(eqn.outvars)) == (list(body.invars), list(body.outvars))
        for eqn in body.eqns
    )


def with_weak_type(array: jax.Array | np.ndarray) -> jax.Array:
    """`array`, weakly typed."""
    return CONVERT.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def on_host(constant: Any) -> Any:
    """A literal's value or a captured array. Like JAX's own reading, this is no transfer."""
    if not isinstance(constant, jax.Array):
        return constant
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        return jax.device_get(constant)


def is_callback(eqn: JaxprEqn) -> bool:
    """Whether `eqn` calls its parameter `callback` on its operands, when the program runs."""
    return eqn.primitive.name in ("pure_callback", "io_callback", "debug_callback")


def has_only_host_effects(jaxpr: Jaxpr) -> bool:
    """Whether its effects, if any, are those of prints and callbacks."""
    return all(type(effect).__name__ in _HOST_EFFECTS for effect in jaxpr.effects)


def has_rule(eqn: JaxprEqn) -> bool:
    """Whether `eqn` holds Python that a transformation runs: a derivative or a remat policy."""
    is_remat = "prevent_cse" in eqn.params and eqn.params.get("policy") is not None
    return is_remat or eqn.primitive is CUSTOM_JVP or eqn.primitive is CUSTOM_VJP


def params_without_rule(eqn: JaxprEqn) -> dict[str, Any]:
    """The parameters that say what such an equation computes when it is only run."""
    if "policy" in eqn.params:
        return {**eqn.params, "policy": None}
    return {"call_jaxpr": eqn.params["call_jaxpr"]}


def without_rule(eqn: JaxprEqn) -> JaxprEqn:
    """An equation that computes the same, and must not be differentiated."""
    if "policy" in eqn.params:
        return eqn.replace(params=params_without_rule(eqn))
    blank = _call_with_refusing_rule()
    return eqn.replace(primitive=CUSTOM_JVP, params={**blank.params, **params_without_rule(eqn)})


@functools.cache
def _call_with_refusing_rule() -> JaxprEqn:
    def refuse(primals: Any, tangents: Any) -> Any:
        raise AssertionError("A program shared without its derivative rules was differentiated.")

    call = jax.custom_jvp(lambda x: x)
    call.defjvp(refuse)
    with jax.core.eval_context():
        return jax.make_jaxpr(call)(0.0).eqns[0]
