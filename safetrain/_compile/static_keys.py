"""Keys that equal a call's static arguments, without keeping those alive.

A call looks up its static arguments as they are, so Python hashes them in C, as JAX does.
Only the key that is stored is built here. It has their hash, and in the place of
each value a stand-in that equals the value.
"""

import contextlib
import functools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any, Self

from jax.tree_util import PyTreeDef

from safetrain._compile.keys import Identity, compared_names, is_plain

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_DEEPEST = 32  # Comparing takes a Python frame for each level.


class StoredKey(tuple[object, ...]):
    """Equals `key`, which has the form of a call and then each static argument's type and value.

    Args:
        owners: Is given each object whose death ends the key's use.
        keeps_equals: Keep any object with an `==` of its own, so that an equal one finds its trace.
    """

    _digest: int

    def __new__(cls, key: tuple[object, ...], owners: list[object], keeps_equals: bool) -> Self:
        items = list(key)
        items[2::2] = [
            value if type(value) in _ATOMS else _stand_in(value, owners, keeps_equals)
            for value in key[2::2]
        ]
        stored = super().__new__(cls, items)
        stored._digest = hash(key)
        return stored

    def __hash__(self) -> int:
        return self._digest


class _Equal:
    """Equals what has the type, the hash and the value that `value` had: so `1` is not `1.0`."""

    __slots__ = ("_digest", "_get", "_kind")

    def __init__(self, value: object, is_weak: bool) -> None:
        self._kind, self._digest = type(value), hash(value)
        self._get: Callable[[], object] = weakref.ref(value) if is_weak else lambda: value

    def __eq__(self, other: object) -> bool:
        if type(other) is not self._kind or hash(other) != self._digest:
            return False
        value = self._get()
        return value is other or (value is not None and value == other)


class _EqualParts:
    """Equals a container of type `kind` that `take_apart` takes to `parts`."""

    __slots__ = ("_kind", "_parts", "_take_apart")

    def __init__(self, kind: type, take_apart: Callable[[Any], object], parts: object) -> None:
        self._kind, self._take_apart, self._parts = kind, take_apart, parts

    def __eq__(self, other: object) -> bool:
        return type(other) is self._kind and self._parts == self._take_apart(other)


def _stand_in(
    value: object, owners: list[object], keeps_equals: bool, path: tuple[int, ...] = ()
) -> object:
    """What equals `value`. Appends to `owners` each object that it refers to weakly.

    Args:
        path: The ids of the containers that lead to `value`, which may contain itself.
    """
    kind: type = type(value)
    if value is None or kind is PyTreeDef:
        return value
    if kind.__eq__ is not object.__eq__:
        if id(value) not in path and len(path) < _DEEPEST:
            inner = functools.partial(
                _stand_in, owners=owners, keeps_equals=keeps_equals, path=(*path, id(value))
            )
            # Its own hash may leave out a part that has none, or a field that is not set yet.
            with contextlib.suppress(TypeError, AttributeError):
                if (parts := _by_parts(value, owners, inner)) is not None:
                    return parts
        is_a_value = kind.__module__.partition(".")[0] in ("builtins", "numpy", "jax", "jaxlib")
        if is_a_value or keeps_equals or _holds_only_plain_data(value):
            return _Equal(value, is_weak=False)
    if kind.__weakrefoffset__:
        owners.append(value)
    return _Equal(value, is_weak=bool(kind.__weakrefoffset__))


def _by_parts(value: Any, owners: list[object], stand_in: Callable[[object], object]) -> object:
    """Take a container apart, so that an equal one built for each call still hits."""
    kind = type(value)
    if kind is tuple and [*map(type, value)] == [tuple, PyTreeDef]:
        # A flattened pytree, as Equinox passes. No namedtuple would take these tuples' places.
        return tuple(map(stand_in, value[0])), value[1]
    if kind.__eq__ is tuple.__eq__:
        return _EqualParts(kind, tuple, tuple(map(stand_in, value)))
    if isinstance(value, types.MethodType) and type(value.__self__).__weakrefoffset__:
        owners.append(value.__self__)
        return _EqualParts(
            kind, _method_parts, (Identity(value.__self__), stand_in(value.__func__))
        )
    if (names := compared_names(kind)) is not None:
        fields = operator.attrgetter(*names) if names[1:] else functools.partial(_fields, names)
        return _EqualParts(kind, fields, tuple(map(stand_in, fields(value))))
    if kind.__name__ == "FrozenDict":
        return _EqualParts(kind, dict, {name: stand_in(item) for name, item in value.items()})
    return None


def _fields(names: list[str], record: object) -> tuple[object, ...]:
    return tuple([getattr(record, name) for name in names])


def _method_parts(method: types.MethodType) -> tuple[Identity, object]:
    return Identity(method.__self__), method.__func__


def _holds_only_plain_data(value: object) -> bool:
    """Such an object costs nothing to keep, and then an equal one finds its trace."""
    has_slots = bool(getattr(value, "__slots__", ()))
    return not has_slots and _is_plain_tuple(tuple(getattr(value, "__dict__", {}).values()))


def _is_plain_tuple(value: object) -> bool:
    return type(value) is tuple and all(is_plain(x) or _is_plain_tuple(x) for x in value)
