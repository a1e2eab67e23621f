"""Run un-jitted code exactly as JAX would, minus the two things that compile on every call.

Those are control flow, whose bodies are new closures each time, and `x ** n` with a concrete `n`,
which JAX compiles once for each value of `n`. Each has a handler here. `install()` makes the
handlers the primitives' own implementations, and without it `run_eagerly` applies them to one call.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from safetrain._compile import recompiles
from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.specialization import Policy
from safetrain._compile.table import Table
from safetrain._jax import jaxprs, originals
from safetrain._jax.checks import verify
from safetrain._jax.intercept import Handler, intercept
from safetrain._jax.settings import jit_is_disabled

T = TypeVar("T")

installed_impls: set[Callable[..., Any]] = set()
"""The implementations that `install()` gives to the primitives."""

own_powers: set[tuple[int, tuple[int, ...]]] = set()
"""The exponents, each with its base's shape, that have earned a program of JAX's own."""

_ORDINARY_EXPONENTS = range(-4, 5)
# `integer_power` is slower than JAX's program for one exponent: by a call's overhead, which is that
# of some 500 elements, and by its 31 passes. After this many elements a compile would have been
# cheaper. A step count moves on before that, and pushes the others out of `_elements`.
_A_CALL, _A_COMPILE, _MOST_COUNTED, _MOST_OWN_POWERS = 500, 500_000, 16, 64
_elements: collections.Counter[tuple[int, tuple[int, ...]]] = collections.Counter()
_highest_exponent = 4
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
    key = primitive, *params, *map(_weakly, params.values())
    dispatcher = _by_bodies.get(key)
    if dispatcher is None:
        dispatcher = Dispatcher(Policy(saves="un-jitted control flow"))
        _by_bodies.add(key, dispatcher, jaxprs.inner_jaxprs(params))

    def bind(*args: Any) -> Any:
        return primitive.bind(*args, **jaxprs.map_inner_jaxprs(jaxprs.replaced, params))

    bind.__name__ = bind.__qualname__ = primitive.name
    return dispatcher.bind(bind)(*args)


def _weakly(parameter: Any) -> Hashable:
    """A parameter as part of a key, which does not keep a body or the branches alive."""
    if type(parameter) is tuple and parameter and type(parameter[0]) in jaxprs.JAXPR_TYPES:
        return tuple(map(weakref.ref, parameter))
    return weakref.ref(parameter) if type(parameter) in jaxprs.JAXPR_TYPES else parameter


def _remat(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """JAX evaluates a `checkpoint` body outside our interception, so we evaluate it here."""
    return run_eagerly(jax.core.eval_jaxpr, *jaxprs.open_jaxpr(params["jaxpr"]), *args)


def integer_pow(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """By one program for all exponents, or `NotImplemented` where JAX's own is better."""
    global _highest_exponent
    (base,), exponent = args, params["y"]
    aval = jax.typeof(base)
    if _has_own_program((exponent, aval.shape), aval.size) or abs(exponent) >= 2**31:
        return NotImplemented
    if aval.ndim and exponent in _ORDINARY_EXPONENTS:
        return NotImplemented
    if not jnp.issubdtype(aval.dtype, jnp.inexact if exponent < 0 else jnp.number):
        return NotImplemented
    if exponent > _highest_exponent:  # JAX would not have met it before.
        _highest_exponent = exponent
        recompiles.saved["powers of a step count"] += 1
    try:
        return (_inverse_power if exponent < 0 else _power)(base, np.int32(abs(exponent)))
    except Exception:  # Such as from a transfer guard. JAX manages, or raises its own error.
        return NotImplemented


def _has_own_program(power: tuple[int, tuple[int, ...]], size: int) -> bool:
    """Count one more use of `power`, and tell whether it has earned one by now."""
    if power not in _elements and len(_elements) >= _MOST_COUNTED:
        _elements.clear()
    _elements[power] += _A_CALL + size
    if _elements[power] >= _A_COMPILE and len(own_powers) < _MOST_OWN_POWERS:
        own_powers.add(power)
    return power in own_powers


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
