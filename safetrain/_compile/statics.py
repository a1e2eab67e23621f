"""Keys for static arguments that compare as JAX's do, without keeping the arguments alive."""

import dataclasses
import types
import weakref
from collections.abc import Hashable
from typing import Any

from safetrain._compile.keys import Identity

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


def static_key(value: Any, owners: list[Any]) -> Hashable:
    """The key of `value`. Appends to `owners` each object whose death ends the key's use.

    Tuples and dataclasses are taken apart, so that an equal one built for each call still hits.
    """
    kind: Any = type(value)
    if kind in _ATOMS:
        return kind, value
    if kind.__eq__ is tuple.__eq__:
        return kind, *[static_key(item, owners) for item in value]
    # The hash is taken on every call, as JAX takes it: a mutable object may have changed it.
    digest = hash(value)
    if kind.__eq__ is not object.__eq__:
        if isinstance(value, types.MethodType) and type(value.__self__).__weakrefoffset__:
            owners.append(value.__self__)
            return Identity(value.__self__), static_key(value.__func__, owners)
        if _compares_fields(kind):
            fields = [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare]
            if all(isinstance(field, Hashable) for field in fields):
                return kind, digest, *[static_key(field, owners) for field in fields]
        if kind.__module__.partition(".")[0] in ("builtins", "numpy", "jax", "jaxlib"):
            return kind, value
        if kind.__name__ == "FrozenDict":
            return kind, frozenset((name, static_key(v, owners)) for name, v in value.items())
    if not kind.__weakrefoffset__:
        return kind, digest, value
    owners.append(value)
    return kind, digest, weakref.ref(value)


def _compares_fields(kind: type) -> bool:
    """Whether `dataclasses` wrote the class's `__eq__`; its code comes from no file."""
    code = getattr(kind.__eq__, "__code__", None)
    return dataclasses.is_dataclass(kind) and code is not None and code.co_filename == "<string>"
