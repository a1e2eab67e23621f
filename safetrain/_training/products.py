"""Check a wide layer's gradient without computing it.

A step checks all gradients before it overwrites any of the state, and so holds them all at once.
But a dense layer's gradient is the product of its input and its output's gradient, and with a small
batch those two are far smaller than the product. So the step checks the factors, and multiplies
them only in the branch that updates. XLA drops the earlier product, which nothing reads.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from safetrain._jax import jaxprs, originals
from safetrain._jax.intercept import intercept
from safetrain._training.carried import all_finite

_LEAST_ELEMENTS, _LEAST_GROWTH = 1 << 18, 4


class _Product(NamedTuple):
    array: jax.Array  # Kept, so that no other array takes its id.
    factors: Sequence[jax.Array]
    compute: Callable[[], jax.Array]


class Products:
    """The thin products that were traced under `noting`."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Product] = {}

    def __contains__(self, array: object) -> bool:
        return id(array) in self._by_id

    def noting(self) -> contextlib.AbstractContextManager[object]:
        dot, transpose = jax.lax.dot_general_p, jax.lax.transpose_p
        return intercept({jaxprs.JIT: self._inline, dot: self._dot, transpose: self._transpose})

    def are_finite(self, grads: list[jax.Array]) -> jax.Array:
        """`all_finite(grads)`. A product is computed only if its factors leave that in doubt."""
        products = [self._by_id[id(x)] for x in grads if x in self]
        others = all_finite([x for x in grads if x not in self])
        if not products:
            return others
        is_certain = jnp.stack([_cannot_overflow(*each.factors) for each in products]).all()
        return others & jax.lax.cond(
            is_certain, lambda: True, lambda: all_finite([each.compute() for each in products])
        )

    def computed_here(self, grads: list[jax.Array]) -> list[jax.Array]:
        """`grads`, with each of the products traced again."""
        return [self._by_id[id(x)].compute() if x in self else x for x in grads]

    def _inline(
        self, jit: Primitive, args: Sequence[jax.Array], params: jaxprs.EqnParams
    ) -> object:
        body = jaxprs.inlinable_jaxpr(jit, params)
        if body is None or not _has_thin_product(body):
            return NotImplemented
        with self.noting():
            return jax.core.eval_jaxpr(*jaxprs.open_jaxpr(body), *args)

    def _dot(self, dot: Primitive, args: Sequence[jax.Array], params: jaxprs.EqnParams) -> object:
        compute = functools.partial(dot.bind, *args, **params)
        array = compute()
        if _is_thin([*map(jax.typeof, (*args, array))], params):
            self._by_id[id(array)] = _Product(array, args, compute)
        return array

    def _transpose(
        self, transpose: Primitive, args: Sequence[jax.Array], params: jaxprs.EqnParams
    ) -> object:
        array = transpose.bind(*args, **params)
        if inner := self._by_id.get(id(args[0])):
            self._by_id[id(array)] = _Product(
                array, inner.factors, lambda: transpose.bind(inner.compute(), **params)
            )
        return array


@functools.cache
def one_at_a_time() -> dict[str, str]:
    """Compiler options for the CPU, where XLA would start the update with all of the products."""
    options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    try:
        originals.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA does not promise to keep its options.
        return {}
    return options


def factored_bytes(gradient: jaxprs.AnyJaxpr) -> int:
    """How much of what this jaxpr returns is thin products."""
    sizes, (jaxpr, consts) = list[int](), jaxprs.open_jaxpr(gradient)

    def measure(*args: jax.Array) -> None:
        products = Products()  # It holds tracers, and so must end with the trace.
        with products.noting():
            results = jax.core.eval_jaxpr(jaxpr, consts, *args)
        sizes.extend(x.size * x.dtype.itemsize for x in results if x in products)

    if _has_thin_product(jaxpr):
        jax.make_jaxpr(measure)(*(var.aval for var in jaxpr.invars))
    return sum(sizes)


def _has_thin_product(jaxpr: jaxprs.AnyJaxpr) -> bool:
    dots = (eqn for eqn in jaxprs.all_equations(jaxpr) if eqn.primitive is jax.lax.dot_general_p)
    return any(_is_thin([x.aval for x in (*e.invars, *e.outvars)], e.params) for e in dots)


def _is_thin(avals: Sequence[Any], params: jaxprs.EqnParams) -> bool:
    (lhs, rhs, out), precision = avals, params["precision"]
    # A named algorithm may round the factors to a type that overflows sooner.
    is_plain = precision is None or isinstance(precision, tuple)
    is_float = lhs.dtype == rhs.dtype == out.dtype and out.dtype in (np.float32, np.float64)
    is_large = out.size >= max(_LEAST_ELEMENTS, _LEAST_GROWTH * (lhs.size + rhs.size))
    return is_plain and is_float and is_large


def _cannot_overflow(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """No sum of products of their elements is larger than this bound. False if either has a NaN."""
    return jnp.abs(lhs).sum() * jnp.abs(rhs).sum() < jnp.finfo(lhs.dtype).max / 4
