"""Run un-jitted code exactly as JAX would, minus the two things that compile on every call.

Those are control flow, whose bodies are new closures each time, and `x ** n` with a concrete `n`,
which JAX compiles once for each value of `n`. Each has a handler here. `install()` makes the
handlers the primitives' own implementations, and without it `run_eagerly` applies them to one call.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from safetrain._compile import recompiles
from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.keys import Identity
from safetrain._compile.specialization import Policy
from safetrain._compile.table import Table
from safetrain._jax import jaxprs, originals
from safetrain._jax.checks import verify
from safetrain._jax.intercept import Handler, intercept
from safetrain._jax.settings import jit_is_disabled

T = TypeVar("T")

FIXED_EXPONENTS = range(-4, 5)
"""The power of an array by one of these is ordinary maths, and is left to JAX."""

installed_impls: set[Callable[..., Any]] = set()
"""The implementations that `install()` gives to the primitives."""

# `integer_power` takes 31 passes, which shows on a larger array. There a constant exponent is worth
# JAX's own program, and so each of the first few exponents gets one.
_SMALL_ARRAY, _MOST_OWN_EXPONENTS = 256, 32
_own_exponents: set[int] = set()
_highest_exponent = 4
_POLICY = Policy(saves="un-jitted control flow")
_by_bodies: Table[Dispatcher] = Table(256)


def run_eagerly(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`fn(*args, **kwargs)` on concrete values, with its control flow run through the cache."""
    if _is_installed() or jit_is_disabled():
        return fn(*args, **kwargs)
    verify()
    with intercept(_HANDLERS):
        return fn(*args, **kwargs)


def run_eagerly_and_tell(fn: Callable[[], T]) -> tuple[T, bool]:
    """`run_eagerly(fn)`, and whether that may have run anything otherwise than JAX would have."""
    if _is_installed():
        return fn(), True
    handled = False

    def noting(handler: Handler, *call: Any) -> Any:
        nonlocal handled
        results = handler(*call)
        handled |= results is not NotImplemented
        return results

    verify()
    with intercept({key: functools.partial(noting, h) for key, h in _HANDLERS.items()}):
        return fn(), handled


def _is_installed() -> bool:
    return jaxprs.INTEGER_POW.impl in installed_impls


def control_flow(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """By a program that goes with the user's functions, or is shared. JAX would keep its own.

    While those functions live, JAX gives the same jaxprs for them. So what we keep holds copies.
    """
    bodies = jaxprs.inner_jaxprs(params)
    others = jaxprs.map_inner_jaxprs(lambda _: None, params)  # type: ignore[arg-type, return-value]
    key: Hashable = primitive, *map(Identity, bodies), *others.items()
    dispatcher = _by_bodies.get(key) or _by_bodies.add(key, Dispatcher(_POLICY), bodies)

    def bind(*args: Any) -> Any:
        return primitive.bind(*args, **jaxprs.map_inner_jaxprs(jaxprs.replaced, params))

    bind.__name__ = primitive.name
    return dispatcher.bind(bind)(*args)


def _remat(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """JAX evaluates a `checkpoint` body outside our interception, so we evaluate it here."""
    return run_eagerly(jax.core.eval_jaxpr, *jaxprs.open_jaxpr(params["jaxpr"]), *args)


def integer_pow(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """By one program for all exponents, or `NotImplemented` where JAX's own is better."""
    global _highest_exponent
    (base,), exponent = args, params["y"]
    aval = jax.typeof(base)
    if (aval.ndim and exponent in FIXED_EXPONENTS) or abs(exponent) >= 2**31:
        return NotImplemented
    if aval.size > _SMALL_ARRAY:
        if len(_own_exponents) < _MOST_OWN_EXPONENTS:
            _own_exponents.add(exponent)
        if exponent in _own_exponents:
            return NotImplemented
    if exponent < 0 and not jnp.issubdtype(aval.dtype, jnp.inexact):
        return NotImplemented
    if exponent > _highest_exponent:  # JAX would not have met it before.
        _highest_exponent = exponent
        recompiles.saved["powers of a step count"] += 1
    try:
        return (_inverse_power if exponent < 0 else _power)(base, np.int32(abs(exponent)))
    except Exception:  # Such as from a transfer guard. JAX manages, or raises its own error.
        return NotImplemented


def integer_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """Square and multiply, so that it rounds as JAX's fixed-exponent program does."""

    def step(carry: Any, _: None) -> Any:
        result, square, bits, has_factor = carry
        is_set = jax.lax.bitwise_and(bits, np.int32(1)).astype(bool)
        product = jax.lax.select(has_factor, result * square, square)
        result = jax.lax.select(is_set, product, result)
        return (result, square * square, bits >> 1, has_factor | is_set), None

    start = jax.lax.full_like(base, 1), base, exponent, False
    return jax.lax.scan(step, start, length=31)[0][0]


_power = originals.jit(integer_power)
_inverse_power = originals.jit(lambda *operands: jax.lax.reciprocal(integer_power(*operands)))
_HANDLERS = {
    **dict.fromkeys(jaxprs.CONTROL_FLOW, control_flow),
    jaxprs.INTEGER_POW: integer_pow,
    jaxprs.REMAT: _remat,
}
