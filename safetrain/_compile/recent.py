"""A table that forgets what was used longest ago."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar


class _Sized(Protocol):
    nbytes: int


T = TypeVar("T", bound=_Sized)


class Recent(Generic[T]):
    """Values by key, in the order of their use. The caller provides any lock."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self.get = self._values.get
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._values)

    def values(self) -> list[T]:
        return list(self._values.values())

    def put(self, key: Hashable, value: T) -> None:
        self.pop(key)
        self._values[key] = value
        self.nbytes += value.nbytes

    def pop(self, key: Hashable) -> None:
        if (value := self._values.pop(key, None)) is not None:
            self.nbytes -= value.nbytes

    def trim(self, count: int, nbytes: float, spare: int = 1) -> list[T]:
        """Drop and return the oldest values that exceed a bound, but never the `spare` newest."""
        dropped = []
        while len(self) > spare and (len(self) > count or self.nbytes > nbytes):
            dropped.append(self._values.popitem(last=False)[1])
            self.nbytes -= dropped[-1].nbytes
        return dropped

    def clear(self) -> None:
        self._values.clear()
        self.nbytes = 0
