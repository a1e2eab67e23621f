"""Run un-jitted code exactly as JAX would, minus the two things that compile on every call.

Those are control flow, whose bodies are new closures each time, and `x ** n` with a concrete `n`,
which JAX compiles once for each value of `n`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from safetrain._compile.dispatch import run_traced
from safetrain._jax import jaxprs
from safetrain._jax.checks import verify
from safetrain._jax.intercept import intercept
from safetrain._jax.settings import jit_is_disabled

T = TypeVar("T")

_FIXED_EXPONENTS = range(-4, 5)


def run_eagerly(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`fn(*args, **kwargs)` on concrete values, with its control flow run through the cache."""
    if jit_is_disabled():
        return fn(*args, **kwargs)
    verify()
    with intercept(_HANDLERS):
        return fn(*args, **kwargs)


def _control_flow(primitive: Any, args: Any, params: dict[str, Any]) -> Any:
    def bind(*args: Any) -> Any:
        return primitive.bind(*args, **params)

    bind.__name__ = primitive.name
    # What we cannot share, JAX still compiles only once if the user passes the same functions.
    return run_traced(bind, *args, only_if_shared=True)


def _integer_pow(primitive: Any, args: Any, params: dict[str, Any]) -> Any:
    (base,), exponent = args, params["y"]
    ordinary_maths = exponent in _FIXED_EXPONENTS and np.ndim(base) > 0
    if ordinary_maths or abs(exponent) >= 2**31:
        return NotImplemented
    if exponent >= 0:
        return _power(base, np.int32(exponent))
    if not jnp.issubdtype(jax.typeof(base).dtype, jnp.inexact):
        return NotImplemented
    return jax.lax.reciprocal(_power(base, np.int32(-exponent)))


@jax.jit
def _power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """Square and multiply, so that it rounds as JAX's fixed-exponent program does."""

    def step(carry: Any, _: None) -> Any:
        result, square, rest = carry
        result *= jnp.where(rest % 2 == 1, square, 1)
        # Squares that no bit needs could overflow, and then spoil the gradient.
        return (result, square * jnp.where(rest > 1, square, 1), rest // 2), None

    return jax.lax.scan(step, (jax.lax.full_like(base, 1), base, exponent), length=31)[0][0]


_HANDLERS = {**dict.fromkeys(jaxprs.CONTROL_FLOW, _control_flow), jaxprs.INTEGER_POW: _integer_pow}
