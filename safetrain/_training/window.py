"""Average over the batches of one optimizer step, as if they were one batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from safetrain._training.model import Numbered
from safetrain.errors import InvalidArgumentError

Window = list[Any]
"""The batches of one optimizer step. Each item stacks batches of one shape on a leading axis."""

WeightFn = Callable[[Any], Any]
BatchFn = Callable[[Numbered, Any, Any], tuple[Numbered, Any]]
"""`(arrays, batch, key) -> the arrays that it replaced, values`."""


def mean_over(
    fn: BatchFn, arrays: Numbered, window: Window, key: Any, weight_fn: WeightFn | None
) -> tuple[Numbered, Any, Any]:
    """Run `fn` on each batch in turn.

    Returns:
        The arrays that it replaced, the weighted mean of its values, and the total weight. That is
        None without `weight_fn`, when batches count by their rows.
    """
    firsts = [jax.tree.map(lambda x: jax.lax.index_in_dim(x, 0, keepdims=False), g) for g in window]
    if len(window) == 1 and all(len(x) == 1 for x in jax.tree.leaves(window)):
        changes, values = fn(arrays, firsts[0], key)
        if weight_fn is None:
            return changes, values, None
        weight = _weight(weight_fn, firsts[0])
        return changes, jax.tree.map(lambda v: _counted(weight, v), values), weight

    shapes = [jax.tree.leaves(group)[0].shape[:2] for group in window]
    if weight_fn is None:
        weights = [jnp.full(count, rows, float) for count, rows in shapes]
    else:
        weights = [jax.lax.map(functools.partial(_weight, weight_fn), group) for group in window]
    total = sum(each.sum() for each in weights)
    outlines = [jax.eval_shape(functools.partial(fn), arrays, batch, key) for batch in firsts]
    changes, types = {i: arrays[i] for changed, _ in outlines for i in changed}, outlines[0][1]
    with jax.numpy_dtype_promotion("standard"):
        sums = jax.tree.map(
            lambda t: jnp.zeros(t.shape, jnp.promote_types(t.dtype, jnp.float32)), types
        )

    def add(carried: Any, inputs: Any) -> Any:
        (changes, sums), (batch, key, share) = carried, inputs
        new, values = fn(arrays | changes, batch, key)

        def plus(total: Any, value: Any) -> Any:
            value = value.astype(total.dtype) * share.astype(total.dtype)
            return total + (value if weight_fn is None else _counted(share, value))

        return (changes | new, jax.tree.map(plus, sums, values)), None

    for i, (group, weight) in enumerate(zip(window, weights, strict=True)):
        keys = None if key is None else jax.random.split(jax.random.fold_in(key, i), len(weight))
        shares = weight / jnp.where(total == 0, 1, total)
        changes, sums = jax.lax.scan(add, (changes, sums), (group, keys, shares))[0]
    means = jax.tree.map(lambda value, t: value.astype(t.dtype), sums, types)
    return changes, means, None if weight_fn is None else total


def _weight(weight_fn: WeightFn, batch: Any) -> jax.Array:
    """The batch's weight, or NaN for one that is negative or not finite."""
    try:
        weight = jnp.asarray(weight_fn(batch))
    except jax.errors.JAXTypeError as error:
        raise InvalidArgumentError(
            "weight_fn is compiled with the step, so it cannot use concrete values. Write it "
            "with jax.numpy, without float() or int()."
        ) from error
    if weight.ndim:
        raise InvalidArgumentError(
            f"weight_fn must return one number for the batch, but returned shape {weight.shape}. "
            "Sum it."
        )
    weight = weight.astype(float)
    return jnp.where((weight >= 0) & (weight < jnp.inf), weight, jnp.nan)


def _counted(weight: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, or zero where it has no weight: a mean over nothing is 0/0, and must not spread.

    A weight of NaN gives NaN, so that the step is not taken.
    """
    return jnp.where(weight > 0, value, weight.astype(value.dtype))
