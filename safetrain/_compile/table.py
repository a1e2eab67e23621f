"""Bounded tables, whose entries can go with the objects that they stand for."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

from safetrain._compile import cache

T = TypeVar("T")


class Table(Generic[T]):
    """Values by key. A value goes when one of the objects that its key stands for dies."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._watchers: weakref.WeakKeyDictionary[T, list[weakref.ref[Any]]]
        self._watchers = weakref.WeakKeyDictionary()
        self.get = self._values.get
        cache.register_user(self)

    def add(self, key: Hashable, value: T, owners: Iterable[Any]) -> T:
        table = weakref.ref(self)

        def drop(_: object) -> None:
            if (alive := table()) is not None:
                alive.discard(key)

        self._watchers[value] = [weakref.ref(owner, drop) for owner in owners]
        self._values[key] = value
        while len(self._values) > self._limit:
            self._values.popitem(last=False)
        return value

    def discard(self, key: Hashable) -> None:
        self._values.pop(key, None)

    def values(self) -> list[T]:
        return list(self._values.values())

    def clear(self) -> None:
        self._values.clear()
