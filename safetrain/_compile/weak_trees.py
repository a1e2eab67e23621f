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
from typing import Any, Generic, TypeVar

from safetrain._compile.signature import Miss
from safetrain._compile.static_fields import StaticObjects, harmed_by_collection

T = TypeVar("T")

_FULL_COLLECTION = 2
# A finalizer of the user's could be waiting for the thread that waits here.
_LONGEST_WAIT_SECONDS = 10


class WeakTrees(Generic[T]):
    """The structures of a call's arguments and of its result, or parts of those.

    Attributes:
        objects: Those in the structure of the arguments.
        on_death: Called when one of them has died, so that no call can have these arguments again.
    """

    def __init__(self, trees: T, objects: StaticObjects) -> None:
        self._trees: T | None = trees
        self.objects = objects
        self.on_death: Callable[[], None] | None = None
        if objects.ids:
            self._spared = harmed_by_collection(trees, objects.ids)
            _watched[id(self)] = self
            if _around_collection not in gc.callbacks:
                gc.callbacks.append(_around_collection)

    def get(self) -> T:
        """Raises `Miss` once they are gone."""
        trees = self._trees
        if trees is None and _collecting.acquire(timeout=_LONGEST_WAIT_SECONDS):
            trees = self._trees
            _collecting.release()
        if trees is None:
            raise Miss
        return trees


class _Cycle:
    """Garbage from the start, and for now the only holder of some structures."""

    def __init__(self, owner: WeakTrees[Any]) -> None:
        self._itself = self
        self._trees, owner._trees = owner._trees, None
        self._key = id(owner)

    def __del__(self) -> None:
        trees, self._trees = self._trees, None
        owner = _watched.get(self._key)
        if owner is None:
            return
        if owner.objects.are_alive():
            owner._trees = trees
        elif owner.on_death is not None:
            owner.on_death()


_watched: weakref.WeakValueDictionary[int, WeakTrees[Any]] = weakref.WeakValueDictionary()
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
            if (owner := ref()) is not None and owner._trees is not None:
                _Cycle(owner)
