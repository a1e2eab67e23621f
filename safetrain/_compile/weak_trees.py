"""Remember a call's pytree structures without keeping the user's model or optimizer alive.

A structure holds the static fields of its nodes, such as a module's lambda or a `TrainState`'s
`apply_fn`, and those may refer to anything. It cannot be weakly referenced or rebuilt. So for the
length of each full garbage collection we leave it in a cycle that nothing refers to. The collector
then decides, as if we were not there, whether the objects in it live. If an object that is compared
by identity dies, no call can have this structure again. If none does, the cycle's finalizer hands
the structure back (PEP 442). Anything else in it that has a finalizer is held throughout.
"""

import gc
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeGuard, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from safetrain._compile.call import Miss
from safetrain._compile.keys import Identity, Key, compared_fields, is_plain
from safetrain._heap import owned_by, walk

T = TypeVar("T")

_HEAVY_BYTES, _HEAVY_OBJECTS = 1 << 16, 20_000
_FULL_COLLECTION = 2
# A full collection takes time in proportion to the heap. So one is run for each so many bytes of
# possible garbage per block of Python's, which makes its cost per byte the same for any heap.
_GARBAGE_BYTES_A_BLOCK = 16
_BYTES_AN_OBJECT = 64
# A finalizer of the user's could be waiting for the thread that waits for a collection to end.
_LONGEST_WAIT_SECONDS = 10
_Registry = type(jax.tree_util.default_registry)  # Every structure refers to it.


class StaticObjects:
    """The objects in a structure that are compared by identity and can die. It holds them weakly.

    Attributes:
        ids: Of those objects.
        is_heavy: They lead to large arrays, or to very many other objects.
        uncounted_bytes: Their size if they are heavy, until `may_be_garbage` has counted it.
    """

    def __init__(self, tree: PyTreeDef | tuple[object, ...] = ()) -> None:
        objects = _compared_by_identity(tree)
        nbytes, count = _weigh(objects)
        self.ids = frozenset(map(id, objects))
        self.is_heavy = nbytes >= _HEAVY_BYTES or count >= _HEAVY_OBJECTS
        self.uncounted_bytes = nbytes + _BYTES_AN_OBJECT * count if self.is_heavy else 0
        # With a callback, a reference is cleared before any finalizer runs, on every Python.
        self._refs = [weakref.ref(each, lambda _: None) for each in objects]

    def are_alive(self) -> bool:
        return all(ref() is not None for ref in self._refs)

    def account_for(self, trees: Iterable[PyTreeDef]) -> bool:
        """Whether all that `trees` keep goes with one of these objects, and can wait to be freed.

        An object with an `==` of its own may hide an array or a closure, whose end we would miss.
        """
        found = kept_alive_by(trees, lambda item: id(item) not in self.ids)
        hidden = (x for x in found if id(x) not in self.ids)
        return not self.is_heavy and not any(_is_array(x) or _is_closure(x) for x in hidden)


def may_be_garbage(replaced: Iterable[StaticObjects]) -> None:
    """Collect, if enough may have been dropped. Device memory does not prompt the collector."""
    for objects in replaced:
        _HOOK.garbage_bytes += objects.uncounted_bytes
        objects.uncounted_bytes = 0
    garbage = _HOOK.garbage_bytes
    if garbage and gc.isenabled() and garbage >= _GARBAGE_BYTES_A_BLOCK * sys.getallocatedblocks():
        gc.collect()


def holds_objects(tree: PyTreeDef) -> bool:
    """Whether keeping `tree` would keep anything that the user may drop."""
    objects = StaticObjects(tree)
    return bool(objects.ids) or not objects.account_for([tree])


class WeakTrees(Generic[T]):
    """Any value that is made of pytree structures, held for as long as its `objects` live.

    Attributes:
        on_death: Called when one of `objects` has died, so that no call can match the value again.
    """

    def __init__(self, trees: T, objects: StaticObjects) -> None:
        self._trees: T | None = trees
        self.objects = objects
        self.on_death: Callable[[], None] | None = None
        self._held_throughout = _with_finalizers(trees, objects.ids) if objects.ids else []
        if objects.ids:
            _HOOK.watch(self)

    def get(self) -> T:
        """Raises `Miss` once the value is gone."""
        trees = self._trees
        if trees is None and _HOOK.collecting.acquire(timeout=_LONGEST_WAIT_SECONDS):
            trees = self._trees
            _HOOK.collecting.release()
        if trees is None:
            raise Miss
        return trees


class _Cycle:
    """Garbage from the start, and for one collection the only holder of a `WeakTrees`' value."""

    def __init__(self, owner: WeakTrees[Any]) -> None:
        self._itself = self
        self._trees, owner._trees = owner._trees, None
        self._key = id(owner)

    def __del__(self) -> None:
        trees, self._trees = self._trees, None
        owner = _HOOK.watched.get(self._key)
        if owner is None:
            return
        if owner.objects.are_alive():
            owner._trees = trees
        elif owner.on_death is not None:
            owner.on_death()


class _CollectionHook:
    """An entry of `gc.callbacks`, which moves each watched value into a `_Cycle`.

    Attributes:
        collecting: Held during a full collection, so that other threads can wait for their values.
        garbage_bytes: How much the user may have dropped since the last full collection.
    """

    def __init__(self) -> None:
        self.watched = weakref.WeakValueDictionary[int, WeakTrees[Any]]()
        self.collecting, self._holds_lock = threading.RLock(), False
        self.garbage_bytes = 0

    def watch(self, trees: WeakTrees[Any]) -> None:
        self.watched[id(trees)] = trees
        if self not in gc.callbacks:
            gc.callbacks.append(self)

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if phase == "stop" and self._holds_lock:
            self._holds_lock = False
            self.collecting.release()
        is_starting = phase == "start" and info["generation"] == _FULL_COLLECTION
        if is_starting and self.collecting.acquire(blocking=False):
            self._holds_lock, self.garbage_bytes = True, 0
            for ref in self.watched.valuerefs():
                if (owner := ref()) is not None and owner._trees is not None:
                    _Cycle(owner)


_HOOK = _CollectionHook()


def _compared_by_identity(tree: object) -> list[object]:
    found: list[object] = []
    for item in walk([tree], _compared_parts):
        if isinstance(item, types.MethodType):  # Whatever its object's `==` says.
            found.append(item.__self__)
        elif isinstance(item, Identity):
            found.append(item.get())
        elif type(item).__eq__ is object.__eq__ and not is_plain(item):
            found.append(item)
    return [x for x in found if type(x).__weakrefoffset__ and not _is_global(x)]


def _compared_parts(value: Any) -> Iterable[object]:
    """What the `==` of `value` is known to compare."""
    kind = type(value)
    if is_plain(value) or kind.__eq__ is object.__eq__:
        return ()
    if isinstance(value, PyTreeDef):
        return value.node_data(), *value.children()
    if kind.__eq__ in (tuple.__eq__, list.__eq__, frozenset.__eq__):
        return value
    if isinstance(value, Mapping) and (kind is dict or kind.__module__.startswith("flax.")):
        return *value.keys(), *value.values()
    if isinstance(value, Key):
        return value.parts
    if "equality_key" in dir(kind):  # One of our optimizers' functions.
        return [value.equality_key]
    return compared_fields(value) or ()


def _weigh(objects: list[object]) -> tuple[int, int]:
    """The bytes of the arrays that `objects` lead to, and how many objects, up to a limit."""
    reached = kept_alive_by(objects, lambda x: not _is_array(x))
    found = list(itertools.islice(reached, _HEAVY_OBJECTS))
    arrays = (x for x in found if _is_array(x) and not isinstance(x, jax.core.Tracer))
    return sum(x.size * x.dtype.itemsize for x in arrays), len(found)


def _with_finalizers(trees: object, apart_from: frozenset[int]) -> list[object]:
    """What in `trees` the collector would close or clear references to, such as an open file."""

    def has_finalizer(item: object) -> bool:
        return hasattr(type(item), "__del__") or weakref.getweakrefcount(item) > 0

    found = kept_alive_by([trees], lambda x: id(x) not in apart_from and not has_finalizer(x))
    return [item for item in found if id(item) not in apart_from and has_finalizer(item)]


def kept_alive_by(roots: Iterable[object], enters: Callable[[object], bool]) -> Iterator[object]:
    """`roots` and what they lead to, apart from classes and globals, which are kept anyway."""

    def mortal(objects: Iterable[object]) -> Iterator[object]:
        return (x for x in objects if not isinstance(x, type) and not _is_global(x))

    return walk(mortal(roots), lambda item: mortal(owned_by(item)) if enters(item) else ())


def _is_global(value: object) -> bool:
    """Whether `value` is a module, or a function or class that its module keeps."""
    if isinstance(value, types.ModuleType | _Registry) or value is types.NoneType:
        return True
    if not callable(value):
        return False
    kind = type(value)
    if not isinstance(value, type | types.FunctionType) and not kind.__module__.startswith("jax"):
        return False
    module = sys.modules.get(getattr(value, "__module__", None) or "", sys)
    return vars(module).get(getattr(value, "__name__", "")) is value


def _is_closure(value: object) -> bool:
    return isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__


def _is_array(value: object) -> TypeGuard[jax.Array | np.ndarray]:
    return isinstance(value, jax.Array | np.ndarray)
