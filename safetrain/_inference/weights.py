"""A model's weights on the device, as few arguments as is worthwhile."""

import collections

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import ArrayLike

from safetrain._inference.template import WeightName, Weights, types_of
from safetrain._support import committed_sharding, is_array, to_numpy, type_name

PackedWeights = tuple[jax.Array, ...]
"""The weights that travel alone, then the stacks, and then a zero if there are stacks."""

# Each argument of a call costs more than copying a small array does, so small arrays of one type
# travel stacked. The total is bounded because the caller may keep its own copy of them.
_SMALL_BYTES = 1 << 14
_PACKED_BYTES = 1 << 20
_WORTH_PACKING = 16


class Packing:
    """Where each weight is among the arguments. It holds no array."""

    def __init__(self, weights: Weights) -> None:
        self._names, self.types, leaves = list(weights), types_of(weights), list(weights.values())
        arrays = {i: x if is_array(x) else np.asarray(x) for i, x in enumerate(leaves)}
        self._shardings = {i: committed_sharding(array) for i, array in arrays.items()}
        self._weak = {
            i for i, x in arrays.items() if jax.typeof(leaves[i]).weak_type and not x.ndim
        }
        self._packs = _packs({i: x for i, x in arrays.items() if i not in self._weak})
        self._alone = sorted(arrays.keys() - {i for pack in self._packs for i in pack})

    def load(self, weights: Weights) -> PackedWeights:
        """The arguments for `weights`, which must have these `types`."""
        leaves = [weights[name] for name in self._names]
        placed: dict[int, jax.Array] = {}
        for i in self._alone:  # Tied weights stay one array.
            if id(leaves[i]) not in placed:
                placed[id(leaves[i])] = self._place(leaves[i], i)
        packs = [
            self._place(np.stack([to_numpy(leaves[i]) for i in pack]), pack[0])
            for pack in self._packs
        ]
        zero = [jax.device_put(np.uint32(0))] if packs else []
        return *(placed[id(leaves[i])] for i in self._alone), *packs, *zero

    def _place(self, leaf: ArrayLike, index: int) -> jax.Array:
        """`leaf` with the placement and type of the leaf it replaces, so that nothing compiles."""
        sharding = self._shardings[index]
        if index in self._weak:
            leaf = np.asarray(leaf).item()
        elif not isinstance(leaf, jax.Array):
            leaf = np.array(leaf)  # On the CPU, JAX would otherwise share the caller's memory.
        elif (sharding is None and leaf.committed) or jax.typeof(leaf).weak_type:
            # A JAX array keeps what is fetched from it, so fetch from a copy that is dropped.
            leaf = jax.device_get(jax.device_put(leaf, may_alias=False))
        return jax.device_put(leaf, sharding)

    def copies(self, arguments: PackedWeights, names: list[WeightName]) -> Weights:
        """Copies that may be donated, of the weights that have any of `names`."""
        wanted = {i: name for i, name in enumerate(self._names) if name in names}
        leaves = dict(zip(self._alone, arguments, strict=False))
        for pack, stack in zip(self._packs, arguments[len(self._alone) :], strict=False):
            rows = {i: row for row, i in enumerate(pack) if i in wanted}
            leaves |= {i: self._place(np.asarray(stack)[row], i) for i, row in rows.items()}
        return {name: jax.device_put(leaves[i], may_alias=False) for i, name in wanted.items()}

    def unpack(self, arguments: PackedWeights) -> Weights:
        """The weights, inside a traced function."""
        leaves = dict(zip(self._alone, arguments, strict=False))
        # The row is counted at run time, so that XLA compiles one kernel for all rows of a stack.
        # Constant rows take four times as long to compile.
        rows = [arguments[-1]] if self._packs else []
        for pack, stack in zip(self._packs, arguments[len(self._alone) :], strict=False):
            while len(rows) < len(pack):
                rows.append(jax.lax.optimization_barrier(rows[-1] + 1))
            for i, row in zip(pack, rows, strict=False):
                leaves[i] = jax.lax.dynamic_index_in_dim(stack, row, keepdims=False)
        return {name: leaves[i] for i, name in enumerate(self._names)}


def _packs(arrays: dict[int, jax.Array | np.ndarray | np.generic]) -> list[list[int]]:
    """The groups of leaves to stack."""
    groups: dict[tuple[str, Sharding | None], list[int]] = collections.defaultdict(list)
    for i, array in arrays.items():
        sharding = committed_sharding(array)
        devices = jax.devices()[:1] if sharding is None else list(sharding.device_set)
        ordinary = not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
        gains = [device.platform for device in devices] in (["cpu"], ["gpu"])
        if ordinary and gains and array.nbytes <= _SMALL_BYTES:
            groups[type_name(array), sharding].append(i)
    packs, room = [], _PACKED_BYTES
    for group in groups.values():
        size = len(group) * arrays[group[0]].nbytes
        if len(group) >= _WORTH_PACKING and size <= room:
            packs.append(group)
            room -= size
    return packs
