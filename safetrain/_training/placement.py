"""Put state and batches on the devices, and bring state back."""

import contextlib
from typing import Any, TypeGuard

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.typing import ArrayLike

from safetrain._optimizers.initial_state import replicate
from safetrain._support import committed_sharding, to_numpy
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError


class Placement:
    """One device, or a mesh over which batches are split.

    Args:
        mesh: By default, the mesh that `params` are sharded over, if any.
        batch_axis: By default `"data"` or `"batch"` if the mesh has it, and else its first axis.
    """

    def __init__(
        self, params: PyTree, mesh: Any = None, batch_axis: str | tuple[str, ...] | None = None
    ) -> None:
        pinned = list(filter(None, map(committed_sharding, jax.tree.leaves(params))))
        if mesh is None:
            mesh = next((s.mesh for s in pinned if isinstance(s, NamedSharding)), None)
        elif not isinstance(mesh, Mesh):
            raise InvalidArgumentError(f"mesh is a {type(mesh).__name__}. Use jax.make_mesh.")
        self.given_mesh, self.mesh, self.batch_shards = mesh, None, 1
        self._home = _with_default_memory(pinned[0]) if pinned else None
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

    def active(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def copy_in(self, tree: PyTree) -> PyTree:
        """`tree` on the devices, strongly typed, in buffers that nothing else uses."""
        return jax.tree.map(lambda leaf: put(leaf, self.sharding_for(leaf)), tree)

    def sharding_for(self, leaf: ArrayLike) -> Sharding | None:
        """Where `leaf` belongs. It keeps its partitioning and its kind of memory."""
        if (own := committed_sharding(leaf)) is None:
            return self._home
        if self.mesh is None or not isinstance(own, NamedSharding):
            if self._home is None:  # Part of an optimizer's state, which may be offloaded.
                return None if own == _with_default_memory(own) else own
            return self._home.with_memory_kind(own.memory_kind)
        if own.mesh.shape_tuple != self.mesh.shape_tuple:
            raise InvalidArgumentError(
                f"params are sharded over a mesh with axes {dict(own.mesh.shape)}, but "
                f"mesh has {dict(self.mesh.shape)}. Use one mesh for both."
            )
        return NamedSharding(self.mesh, own.spec, memory_kind=own.memory_kind)

    def batches(self, tree: PyTree) -> PyTree:
        """Arrays of shape `(steps, batches, examples, ...)`, split by example where they divide."""
        mesh = self.mesh
        if mesh is None:
            return tree

        def split(leaf: jax.Array | np.ndarray) -> jax.Array:
            host, even = to_numpy(leaf), leaf.shape[2] % self.batch_shards == 0
            sharding = NamedSharding(mesh, jax.P(None, None, self._batch_axes) if even else jax.P())
            return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)

        return jax.tree.map(split, tree)

    def on_given_mesh(self, tree: PyTree) -> PyTree:
        """`tree` on the caller's own mesh, whose axes may be explicit."""
        if self.given_mesh == self.mesh:
            return tree

        def move(x: jax.Array) -> jax.Array:
            own: Any = x.sharding
            target = NamedSharding(self.given_mesh, own.spec, memory_kind=own.memory_kind)
            return jax.device_put(x, target)

        return jax.tree.map(move, tree)


def place(leaf: ArrayLike, sharding: Sharding | None) -> jax.Array:
    """`leaf` with that sharding, or uncommitted for None. It may share memory with `leaf`."""
    if isinstance(leaf, jax.Array) and committed_sharding(leaf) == sharding:
        return leaf
    if is_key(leaf):
        data = place(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    is_distributed = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
    if sharding is None or sharding.is_fully_addressable or is_distributed:
        return jax.device_put(leaf if isinstance(leaf, jax.Array) else to_numpy(leaf), sharding)
    host = to_numpy(leaf)
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)


def put(leaf: ArrayLike, sharding: Sharding | None) -> jax.Array:
    """Like `place`, but a strongly typed copy."""
    if is_key(leaf):
        data = put(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    array = place(leaf, sharding)
    return jax.numpy.array(array, array.dtype, copy=True)


def in_device_memory(array: jax.Array) -> jax.Array:
    """`array`, or a copy of one that is offloaded to the host's memory."""
    if not array.committed or array.sharding == _with_default_memory(array.sharding):
        return array
    # On the CPU, `jax.device_put` refuses an offloaded array that a program returned.
    return _to_device_memory(array)


@jax.jit
def _to_device_memory(array: jax.Array) -> jax.Array:
    return jax.device_put(array, jax.memory.Space.Device)


def _with_default_memory(sharding: Any) -> Any:
    return sharding.with_memory_kind(next(iter(sharding.addressable_devices)).default_memory().kind)


def host_copy(leaf: ArrayLike) -> np.ndarray:
    """One NumPy copy of all of `leaf`, or of a PRNG key's data."""
    view = host_view(leaf)
    return view if isinstance(leaf, jax.Array) and not _is_on_cpu(leaf) else view.copy()


def host_view(leaf: ArrayLike) -> np.ndarray:
    """Like `host_copy`, but it shares the memory of an array that is on the CPU."""
    if is_key(leaf):
        leaf = jax.random.key_data(leaf)
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        whole = NamedSharding(leaf.sharding.mesh, jax.P())  # type: ignore[attr-defined]
        leaf = replicate(leaf, whole).addressable_data(0)
    is_on_host = isinstance(leaf, jax.Array) and _is_on_cpu(leaf) and leaf.is_fully_replicated
    return np.asarray(leaf) if is_on_host else to_numpy(leaf)


def with_type_of(template: object, data: ArrayLike) -> ArrayLike:
    """`data`, or if `template` is a typed PRNG key, a key on the CPU that is made of `data`."""
    if not is_key(template) or is_key(data):
        return data
    impls = []  # Found in a trace, because `key_impl` does not take a `jax.ShapeDtypeStruct`.
    jax.eval_shape(lambda key: impls.append(jax.random.key_impl(key)), template)
    with jax.set_mesh(None), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.random.wrap_key_data(jax.numpy.asarray(data), impl=impls[0])


def is_key(leaf: object) -> TypeGuard[jax.Array]:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_on_cpu(array: jax.Array) -> bool:
    return all(device.platform == "cpu" for device in array.devices())
