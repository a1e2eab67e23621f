"""A key for a model or function as it is now: its code and the values that it can read.

Two lambdas with one text and equal surroundings get equal keys. A changed global, closure variable
or configuration field gives another key, so that a stale program is not taken for the new one.
"""

import dataclasses
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from safetrain._compile.keys import Identity, Key, is_plain, plain_key

_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "flax", "optax", "numpy", "scipy"}
_LIBRARIES |= {"chex", "equinox", "safetrain"}
_MAX_OBJECTS = 20_000
_MAX_HASHED_BYTES = 1 << 24


class _TooLarge(Exception):
    pass


def snapshot(value: Any) -> Hashable:
    """The key of `value`. One that is too large to read gets a key that equals no other."""
    try:
        return Key(_Reader().read(value))
    except (_TooLarge, RecursionError):
        return object()


def array_key(array: Any) -> Hashable:
    """The type and contents of a concrete array."""
    aval = jax.typeof(array) if isinstance(array, jax.Array) else (array.dtype, array.shape)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            array = jax.random.key_data(array)
    return aval, hashlib.sha256(np.asarray(array).tobytes()).digest()


def _from_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


class _Reader:
    def __init__(self) -> None:
        self._open: dict[int, int] = {}
        self._definitions: dict[int, Hashable] = {}
        self._instances: dict[int, tuple[int, Any]] = {}
        self._count = 0

    def read(self, value: Any) -> Hashable:
        self._count += 1
        if self._count > _MAX_OBJECTS:
            raise _TooLarge
        if is_plain(value) or isinstance(value, enum.Enum):
            return plain_key(value)
        if id(value) in self._open:
            return "cycle", self._open[id(value)]
        if id(value) in self._definitions:
            return self._definitions[id(value)]
        self._open[id(value)] = len(self._open)
        key = self._read_parts(value)
        del self._open[id(value)]
        if isinstance(value, type):
            self._definitions[id(value)] = key
        return key

    def _all(self, *values: Any) -> Hashable:
        return tuple(map(self.read, values))

    def _read_parts(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if isinstance(value, jax.Array | np.ndarray):
            readable = not isinstance(value, jax.core.Tracer) and value.nbytes <= _MAX_HASHED_BYTES
            if readable and isinstance(value, jax.Array):
                readable = not value.is_deleted() and value.is_fully_addressable
            return array_key(value) if readable else Identity(value)
        if isinstance(value, tuple | list | set | frozenset):
            return Identity(kind), self._all(*value)
        if isinstance(value, Mapping):
            return Identity(kind), self._all(*value.keys(), *value.values())
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return kind, self._all(value.__func__, value.__self__)
        if isinstance(value, functools.partial):
            return kind, self._all(value.func, value.args, value.keywords)
        if isinstance(value, type):
            return self._class(value)
        if dataclasses.is_dataclass(kind):
            return self._dataclass(value)
        if hasattr(kind, "snapshot_key"):
            return value.snapshot_key()
        if isinstance(value, types.SimpleNamespace) or kind.__name__ == "Namespace":
            return kind, self.read(vars(value))
        if isinstance(value, jax.P | jax.sharding.Sharding | jax.sharding.Mesh):
            return value
        if isinstance(value, jax.tree_util.PyTreeDef):
            return kind, self._all(value.node_data(), *value.children())
        if isinstance(value, jax.custom_jvp | jax.custom_vjp):
            names = "fun", "jvp", "fwd", "bwd", "nondiff_argnums"
            return kind, self._all(*(getattr(value, name, None) for name in names))
        if _from_library(kind.__module__):
            inner = getattr(value, "__wrapped__", None) if callable(value) else None
            own = inner is not None and not _from_library(getattr(inner, "__module__", None))
            return Identity(value), self.read(inner) if own else None
        slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
        return Identity(value), self._all(kind, getattr(value, "__dict__", None), slots)

    def _dataclass(self, value: Any) -> Hashable:
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        # Linen shares parameters between places that hold the same module object.
        first_use, _ = self._instances.setdefault(id(value), (len(self._instances), value))
        return first_use, self._all(type(value), *fields)

    def _class(self, kind: type) -> Hashable:
        members = [
            getattr(member, "__func__", member)
            for base in kind.__mro__
            if not _from_library(base.__module__)
            for name, member in vars(base).items()
            if name == "__call__" or not name.startswith(("__", "_abc", "_state", "parent"))
        ]
        return Identity(kind), self._all(*members)

    def _function(self, fn: types.FunctionType) -> Hashable:
        library = _from_library(fn.__globals__.get("__name__"))
        if library and not fn.__closure__:
            return fn.__code__, self._all(fn.__defaults__, fn.__kwdefaults__)
        reachable = [_contents(cell) for cell in fn.__closure__ or ()]
        names = [] if library else sorted(_names(fn.__code__))
        reachable += [fn.__globals__[name] for name in names if name in fn.__globals__]
        for module in reachable[:]:
            if isinstance(module, types.ModuleType) and not _from_library(module.__name__):
                reachable += [vars(module)[name] for name in names if name in vars(module)]
        return fn.__code__, self._all(fn.__defaults__, fn.__kwdefaults__, *reachable)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*inner)
