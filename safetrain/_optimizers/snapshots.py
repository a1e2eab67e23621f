"""Notice that an optimizer's argument, such as a mask, has been changed in place."""

import operator

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from safetrain._optimizers.parts import stays_whole
from safetrain._types import PyTree


class Snapshot:
    """An argument, and the leaves that it had.

    Attributes:
        can_change: Whether the argument is a container or a NumPy array.
    """

    def __init__(self, value: PyTree) -> None:
        self._value = value
        self.leaves, self._tree = self._flatten()
        self._contents = [(x, x.tobytes()) for x in self.leaves if isinstance(x, np.ndarray)]
        is_leaf = value is None or (len(self.leaves) == 1 and self.leaves[0] is value)
        self.can_change = bool(self._contents) or not is_leaf

    def is_current(self) -> bool:
        leaves, tree = self._flatten()
        return (
            tree is not None
            and tree == self._tree
            and all(map(operator.is_, leaves, self.leaves))
            and all(array.tobytes() == contents for array, contents in self._contents)
        )

    def _flatten(self) -> tuple[list[object], PyTreeDef | None]:
        try:
            return jax.tree_util.tree_flatten(self._value, stays_whole)
        except (TypeError, ValueError):  # A dict whose keys cannot be sorted.
            return [], None


def overwrite(old: PyTree, new: PyTree) -> PyTree:
    """Give `old` the contents of `new`, in place where it is mutable. Returns which to use."""
    if type(old) is not type(new) or stays_whole(old):
        return new
    if isinstance(old, np.ndarray) and old.shape == new.shape:
        old[...] = new
    elif isinstance(old, dict):
        items = {key: overwrite(old.get(key), value) for key, value in new.items()}
        old.clear()
        old.update(items)
    elif isinstance(old, list | tuple):
        merged = [*map(overwrite, old, new), *new[len(old) :]]
        if isinstance(old, list):
            old[:] = merged
    elif hasattr(old, "__dict__") and not jax.tree_util.all_leaves([old]):
        overwrite(vars(old), vars(new))
    else:
        return new
    return old
