"""A bounded table, whose entries can go with the objects that their keys stand for."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, Protocol, TypeVar


class _HasSize(Protocol):
    @property
    def nbytes(self) -> int: ...


V = TypeVar("V")
Sized = TypeVar("Sized", bound=_HasSize)


class Table(Generic[V]):
    """Values by key. Beyond `limit` entries, the one that was put longest ago is dropped."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: OrderedDict[Hashable, V] = OrderedDict()
        self._watchers = weakref.WeakKeyDictionary[V, list[weakref.ref[object]]]()
        self.get = self._values.get

    def put(self, key: Hashable, value: V, owners: Iterable[object] = ()) -> V:
        """Store and return `value`. The entry goes as soon as any of `owners` dies."""
        table = weakref.ref(self)

        def drop(_: object) -> None:
            if (alive := table()) is not None:
                alive.discard(key)

        if watchers := [weakref.ref(owner, drop) for owner in owners]:
            self._watchers[value] = watchers
        self.discard(key)
        self._values[key] = value
        while len(self._values) > self._limit:
            self._values.popitem(last=False)
        return value

    def trim(self: "Table[Sized]", max_bytes: float, at_least: int = 1) -> None:
        """Drop the oldest values until the rest fit in `max_bytes`, or `at_least` are left."""
        total = sum(value.nbytes for value in self.values())
        while total > max_bytes and len(self._values) > at_least:
            total -= self._values.popitem(last=False)[1].nbytes

    def discard(self, key: Hashable) -> None:
        self._values.pop(key, None)

    def values(self) -> list[V]:
        return list(self._values.values())

    def clear(self) -> None:
        self._values.clear()
