"""Remember a call's pytree structures without keeping the user's model or optimizer alive.

A structure holds the static fields of its nodes, such as a module's lambda or a `TrainState`'s
`apply_fn`, and those may refer to anything. It cannot be weakly referenced or rebuilt. So for the
length of each full garbage collection we leave it in a cycle that nothing refers to. The collector
then decides, as if we were not there, whether the objects in it live. If one that is compared by
identity dies, no call can have this structure again. If none does, the cycle's finalizer hands the
structure back (PEP 442). Anything else in it that has a finalizer is held throughout.
"""

import gc
import threading
import weakref
from collections.abc import Callable

from jax.tree_util import PyTreeDef

from safetrain._compile.signature import Miss
from safetrain._compile.static_fields import StaticObjects, harmed_by_collection

Pair = tuple[PyTreeDef, PyTreeDef]

_FULL_COLLECTION = 2
# A finalizer of the user's could be waiting for the thread that waits here.
_LONGEST_WAIT_SECONDS = 10


class WeakTrees:
    """The structures of a call's arguments and of its result.

    Attributes:
        objects: Those in `in_tree`.
        on_death: Called when one of them has died, so that no call can have these arguments again.
    """

    def __init__(self, in_tree: PyTreeDef, out_tree: PyTreeDef, objects: StaticObjects) -> None:
        self._pair: Pair | None = in_tree, out_tree
        self.objects = objects
        self.on_death: Callable[[], None] | None = None
        if objects.ids:
            self._spared = harmed_by_collection(self._pair, objects.ids)
            _watched[id(self)] = self
            if _around_collection not in gc.callbacks:
                gc.callbacks.append(_around_collection)

    def get(self) -> Pair:
        """Both structures. Raises `Miss` once they are gone."""
        pair = self._pair
        if pair is None and _collecting.acquire(timeout=_LONGEST_WAIT_SECONDS):
            pair = self._pair
            _collecting.release()
        if pair is None:
            raise Miss
        return pair


class _Cycle:
    """Garbage from the start, and for now the only holder of a pair of structures."""

    def __init__(self, trees: WeakTrees) -> None:
        self._itself = self
        self._pair, trees._pair = trees._pair, None
        self._key = id(trees)

    def __del__(self) -> None:
        pair, self._pair = self._pair, None
        trees = _watched.get(self._key)
        if trees is None:
            return
        if trees.objects.are_alive():
            trees._pair = pair
        elif trees.on_death is not None:
            trees.on_death()


_watched: weakref.WeakValueDictionary[int, WeakTrees] = weakref.WeakValueDictionary()
_collecting = threading.RLock()
_is_locked: list[bool] = []


def _around_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and _is_locked:
        _is_locked.clear()
        _collecting.release()
    is_starting = phase == "start" and info["generation"] == _FULL_COLLECTION
    if is_starting and _collecting.acquire(blocking=False):
        _is_locked.append(True)
        for ref in _watched.valuerefs():
            if (trees := ref()) is not None and trees._pair is not None:
                _Cycle(trees)
