"""Choose how a division rounds.

XLA folds a constant over a constant exactly, but for anything else over a constant it multiplies by
the reciprocal. Then `41 / 41` is below 1, which moves a staircase's step, and `10 / 10` may be
above it, which makes a NaN of `(1 - count / 10) ** 0.9`.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from safetrain._jax import jaxprs


def is_division(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is one that XLA may turn into a product."""
    aval: Any = eqn.outvars[0].aval if eqn.primitive is jaxprs.DIV else None
    return aval is not None and aval.dtype in (np.float16, np.float32, np.float64)


def by_reciprocal(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The equations for a division, as XLA computes it when only the divisor is a constant."""
    dividend, divisor = eqn.invars
    reciprocal, product = Var(divisor.aval), _product()
    return [
        eqn.replace([divisor], [reciprocal], jaxprs.INTEGER_POW, {"y": -1}),
        eqn.replace([dividend, reciprocal], eqn.outvars, product.primitive, product.params),
    ]


def exactly(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The equations for a true division of scalars, even if the divisor is a constant.

    That becomes NaN where the dividend is NaN, which changes no result and hides it from XLA.
    """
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


def as_unjitted(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, dividing scalars by literals as un-jitted code does: outside its control flow."""
    eqns = []
    for eqn in jaxpr.eqns:
        eqns += exactly(eqn) if is_division(eqn) and type(eqn.invars[1]) is Literal else [eqn]
    return jaxprs.replaced(jaxpr, eqns=eqns)


@functools.cache
def _product() -> JaxprEqn:
    with jax.core.eval_context():
        return jax.make_jaxpr(jax.lax.mul)(0.0, 0.0).eqns[-1]
