"""Rules for arrays that a compiled step takes and returns."""

from typing import Any

import jax
import jax.numpy as jnp

from safetrain._support import is_inexact
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError

# Up to this many elements in all, one reduction over all arrays is faster than one for each.
_JOINED_ELEMENTS = 1 << 16


def cast_to_carry_types(new: PyTree, old: PyTree, what: str) -> PyTree:
    """`new` with the types and memory kinds of `old`, since a step must return what it takes."""
    shapes = [[jnp.shape(x) for x in jax.tree.leaves(tree)] for tree in (old, new)]
    paths = [[path for path, _ in jax.tree.leaves_with_path(tree)] for tree in (old, new)]
    if shapes[0] != shapes[1] or paths[0] != paths[1]:
        raise InvalidArgumentError(
            f"{what} must keep its tree and shapes, but went from {jax.tree.map(jnp.shape, old)} "
            f"to {jax.tree.map(jnp.shape, new)}. Start from the form that a step returns."
        )

    def cast(x: jax.Array, target: jax.Array) -> jax.Array:
        before, after = jax.typeof(target), jax.typeof(x)
        if is_inexact(x) and not is_inexact(target):
            raise InvalidArgumentError(
                f"{what} has a leaf that went from {before.dtype} to {after.dtype}. Start it as "
                "a float, such as 0.0."
            )
        if (after.dtype, after.weak_type) != (before.dtype, False):
            x = jax.lax.convert_element_type(x, before.dtype)
        return in_space(x, before.memory_space)

    leaves, structure = jax.tree.flatten(old)
    return structure.unflatten(map(cast, jax.tree.leaves(new), leaves))


def in_space(array: jax.Array, space: Any = jax.memory.Space.Device) -> jax.Array:
    """A traced array, moved between the host's memory and the device's if need be."""
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)


def select(ok: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """The tree `new` if `ok`, and else `old`, without a branch."""

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        if new is old:
            return old
        chosen = jax.lax.select(ok, in_space(new), in_space(old))
        return in_space(chosen, jax.typeof(old).memory_space)

    return jax.tree.map(choose, new, old)


def all_finite(tree: PyTree) -> jax.Array:
    """Whether every element of every float array in `tree` is finite."""
    arrays = [in_space(x) for x in jax.tree.leaves(tree) if is_inexact(x)]
    flags = [jnp.isfinite(x) if jnp.iscomplexobj(x) else jax.lax.is_finite(x) for x in arrays]
    is_sharded = any(not jax.typeof(x).sharding.mesh.empty for x in flags)
    if is_sharded or sum(x.size for x in flags) > _JOINED_ELEMENTS:
        flags = [x.all() for x in flags]
    flat = [jax.lax.reshape(x, (x.size,)) for x in flags]
    return jax.lax.concatenate(flat, 0).all() if flat else jnp.array(True)
