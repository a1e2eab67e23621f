"""Put state and batches on the devices, and bring state back."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from safetrain._optimizers.initial_state import replicate
from safetrain.errors import InvalidArgumentError


class Placement:
    """One device, or a mesh over which batches are split.

    Args:
        mesh: By default, the mesh that `params` are sharded over, if any.
        batch_axis: By default `"data"` or `"batch"` if the mesh has it, and else its first axis.
    """

    def __init__(self, params: Any, mesh: Any = None, batch_axis: Any = None) -> None:
        pinned = [x.sharding for x in jax.tree.leaves(params) if _is_pinned(x)]
        if mesh is None:
            mesh = next((s.mesh for s in pinned if isinstance(s, NamedSharding)), None)
        elif not isinstance(mesh, Mesh):
            raise InvalidArgumentError(f"mesh is a {type(mesh).__name__}. Use jax.make_mesh.")
        self.given_mesh, self.mesh, self.batch_shards = mesh, None, 1
        self._home = pinned[0] if pinned else None
        if mesh is None:
            return
        # With automatic axes, a loss written for one device needs no sharding annotations.
        self.mesh = Mesh(mesh.devices, mesh.axis_names)
        self._home = NamedSharding(self.mesh, jax.P())
        usual = [name for name in ("data", "batch") if name in mesh.axis_names]
        axes = batch_axis or (*usual, *mesh.axis_names)[0]
        self._batch_axes = (axes,) if isinstance(axes, str) else tuple(axes)
        if not set(self._batch_axes) <= set(mesh.axis_names):
            raise InvalidArgumentError(
                f"batch_axis is {batch_axis!r}, but the mesh's axes are {mesh.axis_names}."
            )
        self.batch_shards = int(np.prod([mesh.shape[name] for name in self._batch_axes]))

    def active(self) -> Any:
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def copy_in(self, tree: Any) -> Any:
        """`tree` on the devices, strongly typed, in buffers that nothing else uses."""
        return jax.tree.map(lambda leaf: self.put(leaf, self._sharding_for(leaf)), tree)

    def adopt(self, tree: Any) -> Any:
        """Like `copy_in`, for arrays that we made: those already in place are not copied."""

        def adopt(leaf: Any) -> Any:
            sharding = self._sharding_for(leaf)
            ready = isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type
            if ready and (leaf.sharding if leaf.committed else None) == sharding:
                return leaf
            return self.put(leaf, sharding)

        return jax.tree.map(adopt, tree)

    def _sharding_for(self, leaf: Any) -> Any:
        if (
            self.mesh is None
            or not _is_pinned(leaf)
            or not isinstance(leaf.sharding, NamedSharding)
        ):
            return self._home
        if leaf.sharding.mesh.shape_tuple != self.mesh.shape_tuple:
            raise InvalidArgumentError(
                f"params are sharded over a mesh with axes {dict(leaf.sharding.mesh.shape)}, but "
                f"mesh has {dict(self.mesh.shape)}. Use one mesh for both."
            )
        return NamedSharding(self.mesh, leaf.sharding.spec)

    def put(self, leaf: Any, sharding: Any) -> jax.Array:
        """A new array with `leaf`'s value."""
        if _is_key(leaf):
            data = self.put(jax.random.key_data(leaf), sharding)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        local = sharding is None or sharding.is_fully_addressable
        if isinstance(leaf, jax.Array) and (local or not leaf.is_fully_addressable):
            return _fresh(jax.device_put(leaf, sharding))
        host = np.asarray(leaf)
        if local:
            return _fresh(jax.device_put(host, sharding))
        return _fresh(jax.make_array_from_callback(host.shape, sharding, host.__getitem__))

    def batches(self, tree: Any) -> Any:
        """Arrays of shape `(steps, batches, examples, ...)`, split by example where they divide."""
        mesh = self.mesh
        if mesh is None:
            return tree

        def split(leaf: Any) -> jax.Array:
            leaf, even = np.asarray(leaf), leaf.shape[2] % self.batch_shards == 0
            spec = jax.P(None, None, self._batch_axes) if even else jax.P()
            sharding = NamedSharding(mesh, spec)
            return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

        return jax.tree.map(split, tree)

    def on_given_mesh(self, tree: Any) -> Any:
        """`tree` on the caller's own mesh, whose axes may be explicit."""
        if self.given_mesh == self.mesh:
            return tree
        return jax.tree.map(
            lambda x: jax.device_put(x, NamedSharding(self.given_mesh, x.sharding.spec)), tree
        )


def _fresh(array: jax.Array) -> jax.Array:
    """A strongly typed copy. `device_put` may reuse its input's memory, even NumPy's."""
    return jax.numpy.array(array, array.dtype, copy=True)


def to_host(tree: Any, keys_as_data: bool = False) -> Any:
    """NumPy copies that share no memory with the device. Typed PRNG keys go to the CPU."""

    def fetch(leaf: Any) -> Any:
        if _is_key(leaf):
            data = fetch(jax.random.key_data(leaf))
            return data if keys_as_data else _key_on_cpu(data, jax.random.key_impl(leaf))
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            leaf = replicate(leaf, NamedSharding(leaf.sharding.mesh, jax.P())).addressable_data(0)  # type: ignore[attr-defined]
        return np.array(leaf)

    return jax.tree.map(fetch, tree)


def _key_on_cpu(data: np.ndarray, impl: Any) -> jax.Array:
    with jax.set_mesh(None), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.random.wrap_key_data(jax.numpy.asarray(data), impl=impl)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_pinned(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.committed
