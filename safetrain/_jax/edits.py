"""Make an equation do with an argument what XLA would have made it do with a constant.

XLA divides a constant by a constant exactly, but anything else by multiplying with the constant's
reciprocal. Then `41 / 41` is below 1, which moves a staircase's step, and `10 / 10` may be above
it, which makes a NaN of `(1 - count / 10) ** 0.9`. XLA also decides a comparison of constants, and
drops the computation that the answer switches off.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from safetrain._jax import jaxprs
from safetrain._jax.jaxprs import AnyJaxpr


class Edit(enum.Enum):
    """What to make of a division, or of a comparison."""

    BY_RECIPROCAL = enum.auto()
    EXACTLY = enum.auto()
    ALWAYS_TRUE = enum.auto()
    ALWAYS_FALSE = enum.auto()


Edits: TypeAlias = tuple[tuple[int, "Edit | tuple[Edits, ...]"], ...]
"""The index of each equation that changes, with its edit, or with the edits of its inner jaxprs."""


def edited(jaxpr: AnyJaxpr, edits: Edits, done: dict[Any, AnyJaxpr] | None = None) -> Any:
    """`jaxpr` after `edits`. An inner function that is called many times stays one function."""
    done = {} if done is None else done
    if edits and (id(jaxpr), edits) not in done:
        eqns, by_index = [], dict(edits)
        for index, eqn in enumerate(jaxprs.open_jaxpr(jaxpr)[0].eqns):
            edit = by_index.get(index)
            if isinstance(edit, tuple):
                pairs = zip(jaxprs.inner_jaxprs(eqn.params), edit, strict=True)
                inner = [edited(*pair, done) for pair in pairs]
                eqns.append(eqn.replace(params=jaxprs.with_inner_jaxprs(eqn.params, inner)))
            else:
                eqns += [eqn] if edit is None else _REPLACEMENTS[edit](eqn)
        done[id(jaxpr), edits] = jaxprs.replaced(jaxpr, eqns=eqns)
    return done[id(jaxpr), edits] if edits else jaxpr


def is_division(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is one that XLA may turn into a product."""
    aval: Any = eqn.outvars[0].aval if eqn.primitive is jaxprs.DIV else None
    return aval is not None and aval.dtype in (np.float16, np.float32, np.float64)


def as_unjitted(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, dividing scalars by literals as un-jitted code does: outside its control flow."""
    edits = [
        (index, Edit.EXACTLY)
        for index, eqn in enumerate(jaxpr.eqns)
        if is_division(eqn) and type(eqn.invars[1]) is Literal
    ]
    return edited(jaxpr, tuple(edits))


def _by_reciprocal(eqn: JaxprEqn) -> list[JaxprEqn]:
    dividend, divisor = eqn.invars
    reciprocal, product = Var(divisor.aval), _equation_of(jax.lax.mul, 0.0)
    return [
        eqn.replace([divisor], [reciprocal], jaxprs.INTEGER_POW, {"y": -1}),
        eqn.replace([dividend, reciprocal], eqn.outvars, product.primitive, product.params),
    ]


def _exactly(eqn: JaxprEqn) -> list[JaxprEqn]:
    """A scalar divisor becomes NaN where the dividend is NaN, which hides from XLA what it is."""
    dividend, divisor = eqn.invars
    aval: Any = eqn.outvars[0].aval
    if aval.shape:
        return [eqn]
    is_nan, hidden = Var(aval.update(dtype=np.dtype(bool), weak_type=False)), Var(aval)
    return [
        eqn.replace([dividend, dividend], [is_nan], jaxprs.NOT_EQUAL, {}),
        eqn.replace([is_nan, divisor, dividend], [hidden], jaxprs.SELECT, {}),
        eqn.replace([dividend, hidden]),
    ]


def _always(answer: bool, eqn: JaxprEqn) -> list[JaxprEqn]:
    """`compared | True` or `compared & False`: XLA folds it, and it has the comparison's type."""
    aval: Any = eqn.outvars[0].aval
    compared, decided = Var(aval), Var(aval.update(weak_type=False))
    logic = _equation_of(jax.lax.bitwise_or if answer else jax.lax.bitwise_and, answer)
    constant = Literal(np.bool_(answer), logic.invars[0].aval)
    as_before = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
    return [
        eqn.replace(outvars=[compared]),
        eqn.replace([compared, constant], [decided], logic.primitive, logic.params),
        eqn.replace([decided], eqn.outvars, jaxprs.CONVERT, as_before),
    ]


@functools.cache
def _equation_of(operation: Callable[[Any, Any], Any], operand: float) -> JaxprEqn:
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jaxprs.NO_MESH):
        return jax.make_jaxpr(operation)(operand, operand).eqns[-1]


_REPLACEMENTS: dict[Edit, Callable[[JaxprEqn], list[JaxprEqn]]] = {
    Edit.BY_RECIPROCAL: _by_reciprocal,
    Edit.EXACTLY: _exactly,
    Edit.ALWAYS_TRUE: functools.partial(_always, True),
    Edit.ALWAYS_FALSE: functools.partial(_always, False),
}
