"""Compute with constants on the host, as XLA does while it compiles."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from numpy.typing import ArrayLike

Scalar: TypeAlias = np.ndarray
"""An array without dimensions."""

COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _divide(dividend: Scalar, divisor: Scalar) -> Scalar:
    if is_float(dividend.dtype):
        return dividend / divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor  # Towards zero.


_SAME_IN_NUMPY = "add abs ceil cos exp expm1 floor log log1p sign sin sqrt square tanh"
ELEMENTWISE: dict[str, Callable[..., ArrayLike]] = {
    **COMPARISONS,
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(low, x), high),
    "convert_element_type": lambda x: x,
    "div": _divide,
    "integer_pow": np.power,
    "is_finite": np.isfinite,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sub": np.subtract,
}
"""NumPy's version of each elementwise primitive, by the primitive's name."""


@functools.cache
def is_float(dtype: Hashable) -> bool:
    """Whether `dtype` is a real or complex floating-point type."""
    return isinstance(dtype, np.dtype) and bool(jnp.issubdtype(dtype, jnp.inexact))


def fold(eqn: JaxprEqn, operands: Sequence[Scalar]) -> Scalar | None:
    """What `eqn` computes from `operands`, or None where NumPy and XLA might disagree."""
    name, aval = eqn.primitive.name, eqn.outvars[0].aval
    dtype = getattr(aval, "dtype", None)
    if name not in ELEMENTWISE or not isinstance(dtype, np.dtype):
        return None
    if any(x.dtype.kind == "c" for x in operands):
        return None
    if dtype.kind in "iu" and not _is_defined_for_integers(name, operands, np.iinfo(dtype)):
        return None
    exponent = [eqn.params["y"]] if name == "integer_pow" else []
    with np.errstate(all="ignore"):
        return np.asarray(ELEMENTWISE[name](*operands, *exponent)).astype(dtype)


def _is_defined_for_integers(name: str, operands: Sequence[Scalar], bounds: np.iinfo) -> bool:
    if name in ("div", "rem"):
        return bool((operands[1] > 0).all())
    if is_float(operands[0].dtype):  # A conversion, which XLA saturates and NumPy wraps.
        values = operands[0].astype(float)
        return bool(((bounds.min <= values) & (values <= bounds.max)).all())
    return name != "pow"
