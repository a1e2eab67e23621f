"""Bounded tables, whose entries can go with the objects that they stand for."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

from safetrain._compile import programs

T = TypeVar("T")

SIGNATURES = 256
"""How many argument signatures one function remembers. A forgotten one is traced again."""


def put(table: OrderedDict[Any, T], key: Hashable, value: T) -> None:
    """Add `value` as the newest entry, and drop the oldest that no longer fit."""
    table.pop(key, None)
    table[key] = value
    while len(table) > SIGNATURES:
        table.popitem(last=False)


class Table(Generic[T]):
    """Values by key. A value goes when one of the objects that its key stands for dies."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._watchers: weakref.WeakKeyDictionary[T, list[weakref.ref[Any]]]
        self._watchers = weakref.WeakKeyDictionary()
        self.get = self._values.get
        programs.register_user(self)

    def add(self, key: Hashable, value: T, owners: Iterable[Any]) -> T:
        table = weakref.ref(self)

        def drop(_: object) -> None:
            if (alive := table()) is not None:
                alive._values.pop(key, None)

        self._watchers[value] = [weakref.ref(owner, drop) for owner in owners]
        put(self._values, key, value)
        return value

    def values(self) -> list[T]:
        return list(self._values.values())

    def clear(self) -> None:
        self._values.clear()
