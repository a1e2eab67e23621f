"""RAdam's step-dependent scalars, in forms that do not cancel in float32.

With `L = -log(b2)` and the Langevin function `f(z) = coth(z) - 1/z`, the length of the moving
average is `rho_t = t + f(L/2) - t f(tL/2)`. The textbook form subtracts two numbers near
`2 / (1 - b2)`, and at small `t` keeps few of its digits.

Every `where` here has safe inputs on both sides, so that neither values nor gradients are NaN.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike


class Decay:
    """A decay rate, with `1 - rate` and its logarithm taken in double precision where possible."""

    def __init__(self, rate: Any, dtype: DTypeLike) -> None:
        if isinstance(rate, jax.Array):
            self.rate = rate.astype(dtype)
            self.rest = 1 - self.rate
            self.minus_log = -jnp.log1p(-jnp.minimum(self.rest, 0.5))
        else:
            rest = 1 - float(rate)
            values = float(rate), rest, -math.log1p(-min(rest, 0.5))
            self.rate, self.rest, self.minus_log = (np.asarray(v, dtype) for v in values)  # type: ignore[assignment]
        # Up to one half nothing cancels, and the logarithm may not exist.
        self.slow = self.rate > 0.5

    def power(self, count: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`rate ** count`, and one minus that."""
        exponent = -count.astype(self.rate.dtype) * self.minus_log
        if isinstance(self.slow, np.bool_) and self.slow:
            return jnp.exp(exponent), -jnp.expm1(exponent)
        direct = jax.lax.pow(self.rate, count)
        return (
            jnp.where(self.slow, jnp.exp(exponent), direct),
            jnp.where(self.slow, -jnp.expm1(exponent), 1 - direct),
        )


def _langevin(z: jax.Array) -> jax.Array:
    """`coth(z) - 1/z` as a continued fraction, exact to double precision for `z <= 1/2`."""
    tail: jax.Array | float = 17.0
    for odd in range(15, 1, -2):
        tail = odd + z * z / tail
    return z / tail


def rectification(b2: Decay, count: jax.Array, threshold: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Whether step `count` is rectified, and its factor (1 where it is not)."""
    t = count.astype(b2.rate.dtype)
    limit = 2 / b2.rest - 1
    half = b2.minus_log / 2
    early = b2.slow & (t * half <= 0.5)
    shortfall = _langevin(half) - t * _langevin(jnp.where(early, t * half, 0.5))
    power, correction = b2.power(count)
    late = limit - 2 * t * power / correction
    rho = jnp.where(early, t + shortfall, late)
    # rho_5 is a hair under 5, and adding the shortfall to t first could round it up.
    threshold = jnp.asarray(threshold).astype(t.dtype)
    rectified = jnp.where(early, (t - threshold) + shortfall, late - threshold) >= 0
    rho, limit = jnp.where(rectified, rho, 8.0), jnp.where(rectified, limit, 8.0)
    square = (rho - 4) / (limit - 4) * (rho - 2) / (limit - 2) * limit / rho
    # A threshold under 4 admits steps whose factor has no real value. They stay unrectified.
    rectified &= square > 0
    return rectified, jnp.sqrt(jnp.where(rectified, square, 1.0))
