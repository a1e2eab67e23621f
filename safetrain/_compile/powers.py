"""Un-jitted `x ** n`, which JAX compiles once for each value of a concrete `n`.

An optimizer's `b2 ** count` so compiles on every step. Here one program serves all exponents.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from safetrain._compile.cache import CACHE
from safetrain._jax import originals

Power = tuple[int, tuple[int, ...]]
"""An exponent, and the shape of its base."""

_Carry = tuple[Any, ...]

_ORDINARY_EXPONENTS = range(-4, 5)
# `integer_power` is slower than JAX's program for one exponent: by a call's overhead, which is that
# of some 500 elements, and by its 31 passes. After this many elements a compile would have been
# cheaper. A step count moves on before that, and pushes the other powers out of the count.
_A_CALL, _A_COMPILE, _MOST_COUNTED, _MOST_LEFT_TO_JAX = 500, 500_000, 16, 64


class Powers:
    """Chooses between the shared program and JAX's own. The process has one, `POWERS`.

    Attributes:
        left_to_jax: The powers that have been used enough to earn a program of JAX's own.
    """

    def __init__(self) -> None:
        self.left_to_jax = set[Power]()
        self._elements = collections.Counter[Power]()
        self._highest_exponent = _ORDINARY_EXPONENTS[-1]

    def compute(self, base: jax.Array, exponent: int) -> jax.Array | None:
        """`base ** exponent` by the shared program, or None where JAX's own is better."""
        aval = jax.typeof(base)
        if self._has_earned_a_program((exponent, aval.shape), aval.size) or abs(exponent) >= 2**31:
            return None
        if aval.ndim and exponent in _ORDINARY_EXPONENTS:
            return None
        if not jnp.issubdtype(aval.dtype, jnp.inexact if exponent < 0 else jnp.number):
            return None
        if exponent > self._highest_exponent:  # JAX would not have met it before.
            self._highest_exponent = exponent
            CACHE.saved["powers of a step count"] += 1
        try:
            return (_inverse_power if exponent < 0 else _power)(base, np.int32(abs(exponent)))
        except Exception:  # Such as from a transfer guard. JAX manages, or raises its own error.
            return None

    def _has_earned_a_program(self, power: Power, size: int) -> bool:
        """Count one more use of `power`, and tell whether a compile would have paid by now."""
        if power not in self._elements and len(self._elements) >= _MOST_COUNTED:
            self._elements.clear()
        self._elements[power] += _A_CALL + size
        if self._elements[power] >= _A_COMPILE and len(self.left_to_jax) < _MOST_LEFT_TO_JAX:
            self.left_to_jax.add(power)
        return power in self.left_to_jax


POWERS = Powers()


def integer_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """Square and multiply, so that it rounds as JAX's fixed-exponent program does."""

    def step(carry: _Carry, _: None) -> tuple[_Carry, None]:
        result, square, bits, has_factor = carry
        is_set = jax.lax.bitwise_and(bits, np.int32(1)).astype(bool)
        product = jax.lax.select(has_factor, result * square, square)
        result = jax.lax.select(is_set, product, result)
        return (result, square * square, bits >> 1, has_factor | is_set), None

    start = jax.lax.full_like(base, 1), base, exponent, False
    return jax.lax.scan(step, start, length=31)[0][0]


_power = originals.jit(integer_power)
_inverse_power = originals.jit(lambda *operands: jax.lax.reciprocal(integer_power(*operands)))
