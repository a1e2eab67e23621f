"""The user's objects in a pytree's structure, such as a module's lambda or an `apply_fn`."""

import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from safetrain._compile.keys import Identity, Key, compared_fields, is_plain

_HEAVY_BYTES, _HEAVY_OBJECTS = 1 << 16, 20_000
_Registry = type(jax.tree_util.default_registry)  # Every structure refers to it.


class StaticObjects:
    """The objects that an equal structure must hold too, and that can die. It holds them weakly.

    Attributes:
        ids: Of those objects.
        is_heavy: They lead to arrays, or to very much else.
    """

    def __init__(self, tree: PyTreeDef | tuple[Any, ...] = ()) -> None:
        objects = _compared_by_identity(tree)
        self.ids, self.is_heavy = frozenset(map(id, objects)), _lead_to_arrays(objects)
        # With a callback, a reference is cleared before any finalizer runs, on every Python.
        self._refs = [weakref.ref(each, _nothing) for each in objects]

    def are_alive(self) -> bool:
        return all(ref() is not None for ref in self._refs)


def holds_objects(tree: PyTreeDef) -> bool:
    """Whether keeping `tree` would keep anything that the user may drop."""
    objects = StaticObjects(tree)
    return bool(objects.ids) or not can_be_held_weakly((tree,), objects)


def can_be_held_weakly(trees: tuple[PyTreeDef, ...], objects: StaticObjects) -> bool:
    """Whether all that `trees` keep goes with one of their `objects`, and can wait to be freed.

    An object with an `==` of its own may hide an array or a closure, whose end we would not see.
    """
    found = _reachable(list(trees), lambda item: id(item) not in objects.ids)
    hidden = (x for x in found if id(x) not in objects.ids)
    return not objects.is_heavy and not any(_is_array(x) or _is_closure(x) for x in hidden)


def _is_closure(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__


def _nothing(_: object) -> None:
    pass


def _compared_by_identity(tree: PyTreeDef | tuple[Any, ...]) -> list[Any]:
    pending: list[Any] = [tree]
    seen: dict[int, Any] = {}
    found = []
    while pending:
        item = pending.pop()
        if id(item) in seen or is_plain(item):
            continue
        seen[id(item)] = item
        if isinstance(item, types.MethodType):  # Whatever its object's `==` says.
            found.append(item.__self__)
        elif isinstance(item, Identity):
            found.append(item.get())
        elif type(item).__eq__ is object.__eq__:
            found.append(item)
        else:
            pending += _compared_parts(item)
    return [x for x in found if type(x).__weakrefoffset__ and not _is_global(x)]


def _compared_parts(value: Any) -> Iterator[Any]:
    """What the `==` of `value` is known to compare."""
    kind: Any = type(value)
    if isinstance(value, PyTreeDef):
        yield from (value.node_data(), *value.children())
    elif kind.__eq__ in (tuple.__eq__, list.__eq__, frozenset.__eq__):
        yield from value
    elif isinstance(value, Mapping) and (kind is dict or kind.__module__.startswith("flax.")):
        yield from (*value.keys(), *value.values())
    elif isinstance(value, Key):
        yield from value.parts
    elif "equality_key" in dir(kind):  # One of our optimizers' functions.
        yield value.equality_key
    else:
        yield from compared_fields(value) or ()


def _is_global(value: Any) -> bool:
    """Whether `value` is a module, or a function or class that its module keeps."""
    if isinstance(value, types.ModuleType | _Registry):
        return True
    if not callable(value):
        return False
    kind = type(value)
    if not isinstance(value, type | types.FunctionType) and not kind.__module__.startswith("jax"):
        return False
    module = sys.modules.get(getattr(value, "__module__", None) or "", sys)
    return vars(module).get(getattr(value, "__name__", "")) is value


def _lead_to_arrays(objects: list[Any]) -> bool:
    """Whether keeping `objects` would keep much else."""
    nbytes = 0
    for count, item in enumerate(_reachable(objects, lambda x: not _is_array(x))):
        if _is_array(item) and not isinstance(item, jax.core.Tracer):
            nbytes += item.size * item.dtype.itemsize
        if nbytes >= _HEAVY_BYTES or count >= _HEAVY_OBJECTS:
            return True
    return False


def harmed_by_collection(trees: object, apart_from: frozenset[int]) -> list[Any]:
    """What in `trees` would not survive being taken for garbage, such as an open file."""

    def is_harmed(item: Any) -> bool:
        return hasattr(type(item), "__del__") or weakref.getweakrefcount(item) > 0

    found = _reachable([trees], lambda x: id(x) not in apart_from and not is_harmed(x))
    return [item for item in found if id(item) not in apart_from and is_harmed(item)]


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _reachable(objects: list[Any], enter: Callable[[Any], bool]) -> Iterator[Any]:
    """`objects` and what they keep alive, apart from what a module holds, which is kept anyway."""
    pending = list(objects)
    seen: set[int] = set()
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type) or _is_global(item):
            continue
        seen.add(id(item))
        yield item
        if not enter(item):
            continue
        if isinstance(item, types.FunctionType):
            pending += (item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item))
        else:
            pending += gc.get_referents(item)
