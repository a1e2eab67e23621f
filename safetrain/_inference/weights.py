"""A model's weights on the device, as few arguments as is worthwhile."""

import collections
import math
from typing import Any

import jax
import numpy as np

from safetrain._support import difference, is_array, type_name
from safetrain.errors import InvalidArgumentError

# Each argument of a call costs a fixed time, so small arrays travel together in one buffer.
# The total is bounded because the caller may keep its own copy of them on the device.
_SMALL_BYTES = 1 << 14
_PACKED_BYTES = 1 << 20
_WORTH_PACKING = 16


class Layout:
    """Where each leaf of a tree of weights is among the arguments. It holds no array."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._types = _types(tree)
        self._fixed = {i: leaf for i, leaf in enumerate(leaves) if not _is_weight(leaf)}
        arrays = {i: _as_array(leaf) for i, leaf in enumerate(leaves) if _is_weight(leaf)}
        self._shapes = {i: array.shape for i, array in arrays.items()}
        self._shardings = {i: _pinned(array) for i, array in arrays.items()}
        self._weak = {
            i for i, x in arrays.items() if jax.typeof(leaves[i]).weak_type and not x.ndim
        }
        small: dict[Any, list[int]] = collections.defaultdict(list)
        room = _PACKED_BYTES
        for i in sorted(arrays, key=lambda i: arrays[i].nbytes):
            array, sharding = arrays[i], self._shardings[i]
            ordinary = not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
            on_one_device = sharding is None or isinstance(
                sharding, jax.sharding.SingleDeviceSharding
            )
            fits = array.nbytes <= min(_SMALL_BYTES, room)
            if fits and ordinary and on_one_device and i not in self._weak:
                room -= array.nbytes
                small[jax.dtypes.canonicalize_dtype(array.dtype), sharding].append(i)
        self._packs = [sorted(group) for group in small.values() if len(group) >= _WORTH_PACKING]
        self._alone = sorted(arrays.keys() - {i for pack in self._packs for i in pack})

    def load(self, tree: Any) -> tuple[jax.Array, ...]:
        """The arguments for `tree`, which must match the tree that this layout was made from."""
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
            self._place(np.concatenate([np.asarray(leaves[i]).ravel() for i in pack]), pack[0])
            for pack in self._packs
        ]
        return *(placed[id(leaves[i])] for i in self._alone), *packs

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
        for pack, buffer in zip(self._packs, arguments[len(self._alone) :], strict=True):
            start = 0
            for i in pack:
                end = start + math.prod(self._shapes[i])
                leaves[i], start = (
                    jax.lax.slice(buffer, [start], [end]).reshape(self._shapes[i]),
                    end,
                )
        return self._structure.unflatten([leaves[i] for i in range(len(leaves))])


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
