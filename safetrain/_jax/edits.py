"""Make an equation do with an argument what XLA would have made it do with a constant.

XLA divides a constant by a constant exactly, but anything else by multiplying with the constant's
reciprocal. Then `41 / 41` is below 1, which moves a staircase's step, and `10 / 10` may be above
it, which makes a NaN of `(1 - count / 10) ** 0.9`. XLA also decides a comparison of constants, and
drops the computation that the answer switches off.
"""

import enum
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from safetrain._jax import jaxprs
from safetrain._jax.jaxprs import J


class Edit(enum.Enum):
    """What to make of a division, or of a comparison."""

    BY_RECIPROCAL = enum.auto()
    EXACTLY = enum.auto()
    ALWAYS_TRUE = enum.auto()
    ALWAYS_FALSE = enum.auto()


Edits: TypeAlias = tuple[tuple[int, "Edit | tuple[Edits, ...]"], ...]
"""The index of each equation that changes, with its edit, or with the edits of its inner jaxprs."""


def edited(jaxpr: J, edits: Edits, done: dict[tuple[int, Edits], Any] | None = None) -> J:
    """`jaxpr` after `edits`. An inner function that is called many times stays one function."""
    if not edits:
        return jaxpr
    done = {} if done is None else done
    if (id(jaxpr), edits) not in done:
        eqns = [[eqn] for eqn in jaxprs.open_jaxpr(jaxpr)[0].eqns]
        for index, edit in edits:
            (eqn,) = eqns[index]
            if isinstance(edit, Edit):
                eqns[index] = _REPLACEMENTS[edit](eqn)
            else:
                pairs = zip(jaxprs.inner_jaxprs(eqn.params), edit, strict=True)
                inner = [edited(*pair, done) for pair in pairs]
                eqns[index] = [eqn.replace(params=jaxprs.with_inner_jaxprs(eqn.params, inner))]
        done[id(jaxpr), edits] = jaxprs.replaced(jaxpr, eqns=[*itertools.chain(*eqns)])
    return done[id(jaxpr), edits]


def is_division(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a division that XLA may turn into a product."""
    dtypes = np.float16, np.float32, np.float64
    return eqn.primitive is jaxprs.DIV and jaxprs.array_type(eqn.outvars[0]).dtype in dtypes


def as_unjitted(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, dividing scalars by literals exactly outside its control flow, as un-jitted code."""
    edits = [
        (index, Edit.EXACTLY)
        for index, eqn in enumerate(jaxpr.eqns)
        if is_division(eqn) and type(eqn.invars[1]) is Literal
    ]
    return edited(jaxpr, tuple(edits))


def _by_reciprocal(eqn: JaxprEqn) -> list[JaxprEqn]:
    dividend, divisor = eqn.invars
    reciprocal, product = Var(divisor.aval), jaxprs.sample_equation(jax.lax.mul, 0.0, 0.0)
    return [
        eqn.replace([divisor], [reciprocal], jaxprs.INTEGER_POW, {"y": -1}),
        eqn.replace([dividend, reciprocal], eqn.outvars, product.primitive, product.params),
    ]


def _exactly(eqn: JaxprEqn) -> list[JaxprEqn]:
    """Hide a scalar divisor's value from XLA, by replacing it with NaN if the dividend is NaN."""
    dividend, divisor = eqn.invars
    aval = jaxprs.array_type(eqn.outvars[0])
    if aval.shape:
        return [eqn]
    is_nan, hidden = Var(aval.update(dtype=np.dtype(bool), weak_type=False)), Var(aval)
    return [
        eqn.replace([dividend, dividend], [is_nan], jaxprs.NOT_EQUAL, {}),
        eqn.replace([is_nan, divisor, dividend], [hidden], jaxprs.SELECT, {}),
        eqn.replace([dividend, hidden]),
    ]


def _always(answer: bool, eqn: JaxprEqn) -> list[JaxprEqn]:
    """Fix a comparison's answer as `compared | True` or `compared & False`, which XLA folds."""
    aval = jaxprs.array_type(eqn.outvars[0])
    compared, decided = Var(aval), Var(aval.update(weak_type=False))
    operation = jax.lax.bitwise_or if answer else jax.lax.bitwise_and
    logic = jaxprs.sample_equation(operation, answer, answer)
    constant = Literal(np.bool_(answer), logic.invars[0].aval)
    as_before = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
    return [
        eqn.replace(outvars=[compared]),
        eqn.replace([compared, constant], [decided], logic.primitive, logic.params),
        eqn.replace([decided], eqn.outvars, jaxprs.CONVERT, as_before),
    ]


_REPLACEMENTS: dict[Edit, Callable[[JaxprEqn], list[JaxprEqn]]] = {
    Edit.BY_RECIPROCAL: _by_reciprocal,
    Edit.EXACTLY: _exactly,
    Edit.ALWAYS_TRUE: functools.partial(_always, True),
    Edit.ALWAYS_FALSE: functools.partial(_always, False),
}
