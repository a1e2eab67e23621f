"""Make an initial state look like the states that follow it, and safe to donate."""

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.sharding import Sharding

from safetrain._jax import originals
from safetrain._jax.traces import is_staging
from safetrain._types import PyTree


def settled(state: PyTree, params: PyTree, others: PyTree = ()) -> PyTree:
    """`state` with the same values, as a jitted step would return it.

    Each array gets a buffer of its own, shared with no other and with none in `params` or
    `others`, since a buffer cannot be donated twice. Weak types become strong, and small arrays
    join the parameters' devices, since either would make the second step compile again.
    """
    leaves, structure = jax.tree.flatten(state)
    arrays = [x for x in jax.tree.leaves(params) if isinstance(x, jax.Array)]
    floats = {x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)}
    home = _replicated(arrays)
    taken = {_buffer(x) for x in jax.tree.leaves((arrays, others)) if isinstance(x, jax.Array)}

    def settle(leaf: object) -> object:
        if not isinstance(leaf, jax.Array):
            return leaf
        # A strong float would promote narrower gradients, which a weak one does not.
        if jax.typeof(leaf).weak_type and not (
            jnp.issubdtype(leaf.dtype, jnp.inexact)
            and any(jnp.finfo(kind).bits < jnp.finfo(leaf.dtype).bits for kind in floats)
        ):
            leaf = jax.lax.convert_element_type(leaf, leaf.dtype)
        if home is not None and not isinstance(leaf, Tracer) and not leaf.committed:
            leaf = replicate(leaf, home)
        return unshared(leaf, taken)

    return structure.unflatten([settle(leaf) for leaf in leaves])


def unshared(array: jax.Array, taken: set[int]) -> jax.Array:
    """`array`, or a copy if its buffer is among those `taken`. Adds its buffer to them."""
    if _buffer(array) in taken and not is_staging():
        array = array.copy()
    taken.add(_buffer(array))
    return array


def replicate(array: jax.Array, sharding: Sharding) -> jax.Array:
    """`array` on every device of `sharding`, which may span several processes."""
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return originals.jit(_identity, out_shardings=sharding)(array)


def _identity(x: jax.Array) -> jax.Array:
    return x


def _buffer(array: jax.Array) -> int:
    """A number that is equal for arrays that share a buffer."""
    if isinstance(array, Tracer) or array.is_deleted() or array.size == 0:
        return id(array)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            array = jax.random.key_data(array)
    shard = array if len(array.devices()) == 1 else array.addressable_data(0)
    return shard.unsafe_buffer_pointer()


def _replicated(arrays: list[jax.Array]) -> Sharding | None:
    """The sharding that covers the devices of the parameters, if they are tied to one set."""
    shardings = {x.sharding for x in arrays if not isinstance(x, Tracer) and x.committed}
    if is_staging() or len({frozenset(s.device_set) for s in shardings}) != 1:
        return None
    sharding = shardings.pop()
    if isinstance(sharding, jax.NamedSharding):
        return jax.NamedSharding(sharding.mesh, jax.P())
    return sharding if len(sharding.device_set) == 1 else None
