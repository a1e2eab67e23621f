"""Read and rebuild jaxprs, in the same way on every supported JAX.

Before jax 0.12 a `ClosedJaxpr` holds a `Jaxpr` and its constants. Since then they are one class.
"""

import collections
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import jax
import jax.extend.core as jex
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from safetrain._jax.assumptions import assuming
from safetrain._types import Function

with assuming("jax.extend.core has the jaxpr types and the primitives that it had"):
    JAXPR_TYPES = (Jaxpr, jex.ClosedJaxpr)
    JIT = jex.primitives.jit_p
    CUSTOM_JVP = jex.primitives.custom_jvp_call_p
    CUSTOM_DERIVATIVES = (CUSTOM_JVP, jex.primitives.custom_vjp_call_p)
    CONTROL_FLOW = (jex.primitives.cond_p, jex.primitives.scan_p, jex.primitives.while_p)
    REMAT = jex.primitives.remat_p
    INTEGER_POW = jex.primitives.integer_pow_p
    DIV = jex.primitives.div_p
    CONVERT = jex.primitives.convert_element_type_p
    NOT_EQUAL = jex.primitives.ne_p
    SELECT = jex.primitives.select_n_p
    CONVOLUTION = jex.primitives.conv_general_dilated_p

AnyJaxpr: TypeAlias = "Jaxpr | jex.ClosedJaxpr"
Atom: TypeAlias = jex.Var | jex.Literal
"""An operand of an equation, or a result of a jaxpr."""
EqnParams: TypeAlias = dict[str, Any]
"""An equation's parameters. Each primitive has names and types of its own."""
J = TypeVar("J", bound=AnyJaxpr)

NO_MESH = jax.sharding.AbstractMesh((), ())
_HOST_EFFECTS = ("DebugEffect", "OrderedDebugEffect", "IOEffect", "OrderedIOEffect")


def open_jaxpr(jaxpr: AnyJaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr of either class, as the owner of its equations and its constants."""
    inner: Any = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, list(getattr(jaxpr, "consts", ()))


def replaced(jaxpr: AnyJaxpr, consts: Sequence[object] | None = None, **fields: object) -> Any:
    """A copy of `jaxpr`, of the same class, with other `eqns`, `outvars` or constants."""
    inner, old_consts = open_jaxpr(jaxpr)
    inner = inner.replace(**fields)
    if not isinstance(jaxpr, jex.ClosedJaxpr):
        return inner
    return jex.ClosedJaxpr(inner, old_consts if consts is None else consts)


def with_first_inputs(jaxpr: J, first: Sequence[jex.Var], **fields: object) -> J:
    """As `replaced`, with the inputs `first` before the jaxpr's own."""
    inner = open_jaxpr(jaxpr)[0]
    info = inner.debug_info._replace(arg_names=None)
    return replaced(jaxpr, None, invars=[*first, *inner.invars], debug_info=info, **fields)


def inner_jaxprs(params: EqnParams) -> list[AnyJaxpr]:
    """The jaxprs among an equation's parameters, in the order of `map_inner_jaxprs`."""
    found: list[AnyJaxpr] = []
    for name in sorted(params):
        if isinstance(value := params[name], JAXPR_TYPES):
            found.append(value)
        elif isinstance(value, tuple):
            found += [item for item in value if isinstance(item, JAXPR_TYPES)]
    return found


def map_inner_jaxprs(fn: Callable[[AnyJaxpr], AnyJaxpr], params: EqnParams) -> EqnParams:
    """An equation's parameters, with `fn` applied to each jaxpr among them."""

    def convert(value: object) -> object:
        if isinstance(value, tuple) and any(isinstance(item, JAXPR_TYPES) for item in value):
            items = [fn(item) if isinstance(item, JAXPR_TYPES) else item for item in value]
            return getattr(type(value), "_make", tuple)(items)
        return fn(value) if isinstance(value, JAXPR_TYPES) else value

    return params | {name: convert(params[name]) for name in sorted(params)}


def with_inner_jaxprs(params: EqnParams, inner: Sequence[AnyJaxpr]) -> EqnParams:
    """An equation's parameters, with `inner` in place of its `inner_jaxprs`."""
    remaining = iter(inner)
    return map_inner_jaxprs(lambda _: next(remaining), params)


def array_type(atom: Atom) -> jax.core.ShapedArray:
    """The type of an atom that is known to be an array, as a literal is."""
    assert isinstance(atom.aval, jax.core.ShapedArray)
    return atom.aval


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
    """`closed`, taking the inputs `first` before its own. Its constants must be among `first`."""
    jaxpr = consts_as_arguments(closed)[0]
    return jex.ClosedJaxpr(jaxpr.replace(invars=[*first, *open_jaxpr(closed)[0].invars]), [])


def used_inputs(closed: AnyJaxpr) -> list[bool]:
    """For each argument, whether a result or an effect may depend on it."""
    jaxpr, consts = consts_as_arguments(closed)
    return list(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][len(consts) :])


def swap_consts(closed: AnyJaxpr, new_by_id: Mapping[int, object]) -> None:
    """Give `closed`, which must be ours alone, equal constants in place of its own."""
    consts = getattr(closed, "consts", [])
    consts[:] = [new_by_id.get(id(const), const) for const in consts]


def captured_tracers(traced: jax.stages.Traced) -> list[jax.Array]:
    """The constants that `jit` has made leading arguments: all of them, if any is a tracer."""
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
    """The jaxpr of the jitted call that JAX is compiling. JAX's compile event names no jaxpr."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_pjit_call_impl_python":
            return frame.f_locals.get("jaxpr")
    return None


def inlinable_jaxpr(primitive: jex.Primitive, params: EqnParams) -> Jaxpr | None:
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


def on_host(constant: ArrayLike) -> ArrayLike:
    """Fetch a literal's value or a captured array. As in JAX, no transfer guard objects."""
    if not isinstance(constant, jax.Array):
        return constant
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        return jax.device_get(constant)


def is_callback(eqn: JaxprEqn) -> bool:
    """Whether `eqn` calls its parameter `callback` on its operands, when the program runs."""
    return eqn.primitive.name in ("pure_callback", "io_callback", "debug_callback")


def has_only_host_effects(jaxpr: Jaxpr) -> bool:
    """Whether the effects of `jaxpr`, if any, are those of prints and callbacks."""
    return all(type(effect).__name__ in _HOST_EFFECTS for effect in jaxpr.effects)


def has_rule(eqn: JaxprEqn) -> bool:
    """Whether `eqn` holds Python that a transformation runs: a derivative or a remat policy."""
    is_remat = "prevent_cse" in eqn.params and eqn.params.get("policy") is not None
    return is_remat or eqn.primitive in CUSTOM_DERIVATIVES


def params_without_rule(eqn: JaxprEqn) -> EqnParams:
    """The parameters that say what an equation with a rule computes when it is only run."""
    if "policy" in eqn.params:
        return {**eqn.params, "policy": None}
    return {"call_jaxpr": eqn.params["call_jaxpr"]}


def without_rule(eqn: JaxprEqn) -> JaxprEqn:
    """An equation that computes what `eqn` does without its rule. It cannot be differentiated."""
    if "policy" in eqn.params:
        return eqn.replace(params=params_without_rule(eqn))
    blank = sample_equation(_call_with_refusing_rule, 0.0)
    return eqn.replace(primitive=CUSTOM_JVP, params={**blank.params, **params_without_rule(eqn)})


def _call_with_refusing_rule(x: jax.Array) -> jax.Array:
    def refuse(primals: object, tangents: object) -> NoReturn:
        raise AssertionError("A program shared without its derivative rules was differentiated.")

    call = jax.custom_jvp(lambda x: x)
    call.defjvp(refuse)
    return call(x)


@functools.cache
def sample_equation(fn: Function, *args: float) -> JaxprEqn:
    """The last equation of `fn(*args)`, for its parameters, whose types JAX keeps private."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(NO_MESH):
        return jax.make_jaxpr(fn)(*args).eqns[-1]
