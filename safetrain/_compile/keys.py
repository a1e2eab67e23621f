"""Pieces that cache keys are made of."""

import dataclasses
import enum
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_EXACT = frozenset({type(None), bool, int, str, bytes, type(Ellipsis), range})
_PLAIN = (int, float, complex, str, np.generic, np.dtype)
_SHORT_BYTES = 64


def is_plain(value: object) -> bool:
    """Whether `value` is immutable data that refers to nothing: a number, string or dtype."""
    if type(value) in _EXACT:
        return True
    if isinstance(value, type):
        is_numpy_or_jax = issubclass(value, np.generic) or type(value) is type(jnp.float32)
        return is_numpy_or_jax or value in (bool, int, float, complex)
    return isinstance(value, _PLAIN) and not callable(value)


def plain_key(value: object) -> Hashable:
    """A key that tells `1`, `1.0` and `True` apart, and `0.0` from `-0.0`, and equates NaNs."""
    kind: type = type(value)
    if kind in _EXACT or isinstance(value, enum.Enum):
        return kind, value
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    return kind, repr(value) if isinstance(value, float | complex) else value


def array_key(array: object) -> Hashable:
    """The type and present contents of a concrete array or number."""
    aval = None
    if isinstance(array, jax.Array):
        aval = jax.typeof(array)
        with jax.core.eval_context():
            is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
            array = jax.device_get(jax.random.key_data(array) if is_key else array)
    host = np.asarray(array)
    contents = host.tobytes()
    if len(contents) > _SHORT_BYTES:
        contents = hashlib.sha256(contents).digest()
    return aval, host.dtype, host.shape, contents


def is_readable(array: object) -> bool:
    """Whether this process can read the contents of `array`."""
    if not isinstance(array, jax.Array):
        return isinstance(array, np.ndarray | np.generic)
    is_concrete = not isinstance(array, jax.core.Tracer)
    return is_concrete and not array.is_deleted() and array.is_fully_addressable


def compared_names(kind: type) -> list[str] | None:
    """The fields that `==` compares, if `dataclasses` wrote it: its code comes from no file."""
    code = getattr(kind.__eq__, "__code__", None)
    if not dataclasses.is_dataclass(kind) or code is None or code.co_filename != "<string>":
        return None
    return [field.name for field in dataclasses.fields(kind) if field.compare]


def compared_fields(value: object) -> list[object] | None:
    """The values of the fields that `compared_names` gives. One that is not set is `MISSING`."""
    names = compared_names(type(value))
    return None if names is None else [getattr(value, name, dataclasses.MISSING) for name in names]


class Key:
    """A tuple that computes its hash once."""

    __slots__ = ("_hash", "parts")

    def __init__(self, *parts: object) -> None:
        self.parts: tuple[Any, ...] = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Key) and self._hash == other._hash and self.parts == other.parts
        )


class Identity:
    """Stands for one object, without keeping it alive."""

    __slots__ = ("_id", "get")

    def __init__(self, value: object) -> None:
        self._id = id(value)
        self.get: Callable[[], Any] = weakref.ref(value)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, Identity) and self.get() is other.get() is not None
