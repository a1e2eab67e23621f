"""Pieces that cache keys are made of."""

import enum
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

_EXACT = frozenset({type(None), bool, int, str, bytes, type(Ellipsis), range})
_PLAIN = (int, float, complex, str, np.generic, np.dtype)


def is_plain(value: Any) -> bool:
    """Whether `value` is immutable data that refers to nothing: a number, string or dtype."""
    if type(value) in _EXACT or isinstance(value, _PLAIN):
        return True
    return isinstance(value, type) and (
        value in (bool, int, float, complex)
        or issubclass(value, np.generic)
        or isinstance(getattr(value, "dtype", None), np.dtype)
    )


def plain_key(value: Any) -> Hashable:
    """A key that tells `1`, `1.0` and `True` apart, and `0.0` from `-0.0`, and equates NaNs."""
    kind: Any = type(value)
    if kind in _EXACT or isinstance(value, enum.Enum):
        return kind, value
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    return kind, repr(value) if isinstance(value, float | complex) else value


class Key:
    """A tuple that computes its hash once."""

    __slots__ = ("_hash", "parts")

    def __init__(self, *parts: Any) -> None:
        self.parts = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Key) and self._hash == other._hash and self.parts == other.parts
        )


class Identity:
    """Stands for one object, without keeping it alive where Python allows that."""

    __slots__ = ("_id", "get")

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        try:
            self.get: Any = weakref.ref(value)
        except TypeError:
            self.get = lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, Identity) and self.get() is other.get() is not None
