"""A model's weights on the device, as few arguments as is worthwhile."""

import collections
from typing import Any

import jax
import numpy as np

from safetrain._support import difference, is_array, type_name
from safetrain.errors import InvalidArgumentError

# Each argument of a call costs more than copying a small array does, so small arrays of one type
# travel stacked. The total is bounded because the caller may keep its own copy of them.
_SMALL_BYTES = 1 << 14
_PACKED_BYTES = 1 << 20
_WORTH_PACKING = 16


class Packing:
    """Where each leaf of a tree of weights is among the arguments. It holds no array."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._types = _types(tree)
        self._fixed = {i: leaf for i, leaf in enumerate(leaves) if not _is_weight(leaf)}
        arrays = {i: _as_array(leaf) for i, leaf in enumerate(leaves) if _is_weight(leaf)}
        self._shardings = {i: _pinned(array) for i, array in arrays.items()}
        self._weak = {
            i for i, x in arrays.items() if jax.typeof(leaves[i]).weak_type and not x.ndim
        }
        self._packs = _packs({i: x for i, x in arrays.items() if i not in self._weak})
        self._alone = sorted(arrays.keys() - {i for pack in self._packs for i in pack})

    def load(self, tree: Any) -> tuple[jax.Array, ...]:
        """The arguments for `tree`, which must match the tree that this packing was made from."""
        if problem := difference(self._types, _types(tree)):
            raise InvalidArgumentError(
                f"The new weights do not match the model's: {problem}. Pass weights with the "
                "same tree, shapes and dtypes, or make a new predictor. The old ones still work."
            )
        named = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        leaves = [named[name] for name in self._types]
        placed: dict[int, Any] = {}
        for i in self._alone:  # Tied weights stay one array.
            if id(leaves[i]) not in placed:
                placed[id(leaves[i])] = self._place(leaves[i], i)
        packs = [
            self._place(np.stack([np.asarray(leaves[i]) for i in pack]), pack[0])
            for pack in self._packs
        ]
        zero = [jax.device_put(np.uint32(0))] if packs else []
        return *(placed[id(leaves[i])] for i in self._alone), *packs, *zero

    def _place(self, leaf: Any, index: int) -> jax.Array:
        """`leaf` with the placement and type of the leaf it replaces, so that nothing compiles."""
        sharding = self._shardings[index]
        if index in self._weak:
            leaf = np.asarray(leaf).item()
        elif not isinstance(leaf, jax.Array):
            leaf = np.array(leaf)  # On the CPU, JAX would otherwise share the caller's memory.
        elif (sharding is None and leaf.committed) or jax.typeof(leaf).weak_type:
            leaf = jax.device_get(leaf)
        return jax.device_put(leaf, sharding)

    def unpack(self, arguments: tuple[jax.Array, ...]) -> Any:
        """The tree of weights, inside a traced function."""
        leaves = {**self._fixed, **dict(zip(self._alone, arguments, strict=False))}
        # The row is counted at run time, so that XLA compiles one kernel for all rows of a stack.
        # Constant rows take four times as long to compile.
        rows = [arguments[-1]] if self._packs else []
        for pack, stack in zip(self._packs, arguments[len(self._alone) :], strict=False):
            while len(rows) < len(pack):
                rows.append(jax.lax.optimization_barrier(rows[-1] + 1))
            for i, row in zip(pack, rows, strict=False):
                leaves[i] = jax.lax.dynamic_index_in_dim(stack, row, keepdims=False)
        return self._structure.unflatten([leaves[i] for i in range(len(leaves))])


def _packs(arrays: dict[int, Any]) -> list[list[int]]:
    """The groups of leaves to stack."""
    groups: dict[Any, list[int]] = collections.defaultdict(list)
    for i, array in arrays.items():
        sharding = _pinned(array)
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


def _is_weight(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, float | complex)


def _as_array(leaf: Any) -> Any:
    return leaf if is_array(leaf) else np.asarray(leaf)


def _pinned(array: Any) -> Any:
    return array.sharding if isinstance(array, jax.Array) and array.committed else None


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/") or "the array"


def _types(tree: Any) -> dict[str, str]:
    return {
        _name(path): type_name(_as_array(leaf)) if _is_weight(leaf) else repr(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
