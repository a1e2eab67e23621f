"""Convolutions that stay fast inside a loop on the CPU.

XLA's fast CPU kernel needs channels-last operands. XLA transposes others into that layout, but only
outside loops, and a convolution's gradients are never in it. So loops get a primitive that is
JAX's convolution in every respect, derivatives included, until it is lowered for the CPU.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from jax import Array
from jax.interpreters import ad, batching, mlir

from safetrain._jax import jaxprs
from safetrain._jax.jaxprs import CONVOLUTION, AnyJaxpr
from safetrain._jax.traces import current_trace, freed_on_error
from safetrain._types import Function, PyTree

_loop_conv = jex.Primitive("conv_in_loop")


def with_loop_convolutions(fn: Function, *args: PyTree) -> PyTree:
    """`fn(*args)` under a trace, with each of its convolutions replaced by ours."""
    out_trees = []

    # A new function each time, since JAX does not call a function that it has traced before.
    @freed_on_error(current_trace())
    def flat(*args: PyTree) -> list[Array]:
        leaves, tree = jax.tree.flatten(fn(*args))
        out_trees.append(tree)
        return leaves

    jaxpr = _swap_convolutions(jax.make_jaxpr(flat)(*args))
    results = jax.core.eval_jaxpr(*jaxprs.open_jaxpr(jaxpr), *jax.tree.leaves(args))
    return out_trees[0].unflatten(results)


def _swap_convolutions(jaxpr: AnyJaxpr) -> AnyJaxpr:
    if not any(eqn.primitive is CONVOLUTION for eqn in jaxprs.all_equations(jaxpr)):
        return jaxpr
    eqns = [
        eqn.replace(primitive=_loop_conv)
        if eqn.primitive is CONVOLUTION
        else eqn.replace(params=jaxprs.map_inner_jaxprs(_swap_convolutions, eqn.params))
        for eqn in jaxprs.open_jaxpr(jaxpr)[0].eqns
    ]
    return jaxprs.replaced(jaxpr, eqns=eqns)


def _channels_last(
    lhs: Array,
    rhs: Array,
    *,
    dimension_numbers: jax.lax.ConvDimensionNumbers,
    **params: object,
) -> Array:
    rank = lhs.ndim
    activations = (0, rank - 1, *range(1, rank - 1))
    wanted = jax.lax.ConvDimensionNumbers(
        activations, (rank - 1, rank - 2, *range(rank - 2)), activations
    )
    if dimension_numbers == wanted or params["out_sharding"] is not None:
        return CONVOLUTION.bind(lhs, rhs, dimension_numbers=dimension_numbers, **params)

    def move(array: Array, source: Sequence[int], target: Sequence[int]) -> Array:
        return jax.lax.transpose(array, [source[i] for i in np.argsort(target).tolist()])

    # Without the barriers XLA folds the transposes back into the convolution.
    lhs, rhs = jax.lax.optimization_barrier(
        (move(lhs, dimension_numbers[0], wanted[0]), move(rhs, dimension_numbers[1], wanted[1]))
    )
    result = CONVOLUTION.bind(lhs, rhs, dimension_numbers=wanted, **params)
    return move(jax.lax.optimization_barrier(result), wanted[2], dimension_numbers[2])


def _transpose(
    cotangent: Array | ad.Zero, lhs: Any, rhs: Any, **params: object
) -> list[Array | None]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    for_lhs = ad.is_undefined_primal(lhs)
    unknown, known = (lhs, rhs) if for_lhs else (rhs, lhs)

    def pull_back(cotangent: Array, known: Array) -> Array:
        def convolve(x: Array) -> Array:
            return CONVOLUTION.bind(*((x, known) if for_lhs else (known, x)), **params)

        return jax.linear_transpose(convolve, unknown.aval)(cotangent)[0]

    result = with_loop_convolutions(pull_back, cotangent, known)
    return [result, None] if for_lhs else [None, result]


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], **params: object
) -> tuple[Array, int]:
    mapped = jax.vmap(functools.partial(CONVOLUTION.bind, **params), tuple(axes))
    return with_loop_convolutions(mapped, *args), 0


_loop_conv.def_impl(CONVOLUTION.bind)
_loop_conv.def_effectful_abstract_eval(CONVOLUTION.abstract_eval)
ad.defjvp(
    _loop_conv,
    lambda tangent, lhs, rhs, **params: _loop_conv.bind(tangent, rhs, **params),
    lambda tangent, lhs, rhs, **params: _loop_conv.bind(lhs, tangent, **params),
)
ad.primitive_transposes[_loop_conv] = _transpose
batching.primitive_batchers[_loop_conv] = _batch
mlir.register_lowering(_loop_conv, mlir.lower_fun(CONVOLUTION.bind, multiple_results=False))
mlir.register_lowering(_loop_conv, mlir.lower_fun(_channels_last, multiple_results=False), "cpu")
