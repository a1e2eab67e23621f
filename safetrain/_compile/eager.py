"""Run un-jitted code exactly as JAX would, minus the two things that compile on every call.

Those are control flow, whose bodies are new closures each time, and `x ** n` with a concrete `n`,
which JAX compiles once for each value of `n`.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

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

_FIXED_EXPONENTS = range(-4, 5)
_POLICY = Policy(saves="un-jitted control flow")
_by_bodies: Table[Dispatcher] = Table(256)
_highest_exponent = 4


def run_eagerly(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`fn(*args, **kwargs)` on concrete values, with its control flow run through the cache."""
    if jit_is_disabled():
        return fn(*args, **kwargs)
    verify()
    with intercept(_HANDLERS):
        return fn(*args, **kwargs)


def run_eagerly_and_tell(fn: Callable[[], T]) -> tuple[T, set[Any]]:
    """`run_eagerly(fn)`, and the primitives that it ran otherwise than JAX would have."""
    handled = set()

    def noting(handler: Handler, *call: Any) -> Any:
        results = handler(*call)
        if results is not NotImplemented:
            handled.add(call[0])
        return results

    verify()
    with intercept({key: functools.partial(noting, h) for key, h in _HANDLERS.items()}):
        return fn(), handled


def _control_flow(primitive: Any, args: Any, params: dict[str, Any]) -> Any:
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


def _remat(primitive: Any, args: Any, params: dict[str, Any]) -> Any:
    """JAX runs its equations one by one too, but out of our sight."""
    return run_eagerly(jax.core.eval_jaxpr, *jaxprs.open_jaxpr(params["jaxpr"]), *args)


def _integer_pow(primitive: Any, args: Any, params: dict[str, Any]) -> Any:
    global _highest_exponent
    (base,), exponent = args, params["y"]
    ordinary_maths = exponent in _FIXED_EXPONENTS and np.ndim(base) > 0
    # Our loop takes 31 passes over the array. A few programs are cheaper.
    ordinary_maths |= abs(exponent) <= 32 and np.size(base) > 1024
    if ordinary_maths or abs(exponent) >= 2**31:
        return NotImplemented
    if exponent > _highest_exponent:  # JAX would not have met it before.
        _highest_exponent = exponent
        recompiles.saved["powers of a step count"] += 1
    if exponent >= 0:
        return _power(base, np.int32(exponent))
    if not jnp.issubdtype(jax.typeof(base).dtype, jnp.inexact):
        return NotImplemented
    return jax.lax.reciprocal(_power(base, np.int32(-exponent)))


def integer_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """Square and multiply, so that it rounds as JAX's fixed-exponent program does."""

    def step(carry: Any, _: None) -> Any:
        result, square, rest = carry
        result *= jnp.where(rest % 2 == 1, square, 1)
        # Squares that no bit needs could overflow, and then spoil the gradient.
        return (result, square * jnp.where(rest > 1, square, 1), rest // 2), None

    return jax.lax.scan(step, (jax.lax.full_like(base, 1), base, exponent), length=31)[0][0]


_power = originals.jit(integer_power)
_HANDLERS = {
    **dict.fromkeys(jaxprs.CONTROL_FLOW, _control_flow),
    jaxprs.INTEGER_POW: _integer_pow,
    jaxprs.REMAT: _remat,
}
