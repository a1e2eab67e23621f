"""Find what holds an object, and write the way to it as Python."""

import collections
import contextlib
import contextvars
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from safetrain._heap import walk
from safetrain._jax.jaxprs import JAXPR_TYPES

_CLOSED = (*JAXPR_TYPES, jax.core.Trace, types.FrameType)
_MEMO = "_lru_cache_wrapper"


class Reach(NamedTuple):
    """How far a search goes.

    Attributes:
        enters: Whether to look into a module, given its globals. JAX's derivative rules and caches
            hold tracers for good reasons.
        ends: How many items to look at, at each end of a container.
        most: After how many objects to give up.
    """

    enters: Callable[[dict[str, object]], bool] = lambda namespace: (
        str(namespace.get("__name__")).partition(".")[0] not in ("jax", "jaxlib")
    )
    ends: int = sys.maxsize
    most: int = sys.maxsize


def find_holder(
    wanted: Callable[[list[Any]], bool], reach: Reach, *roots: object
) -> tuple[jax.core.Tracer, str] | None:
    """A wanted tracer that `roots` or any module can reach, and a description of its holder.

    Args:
        wanted: Is given the chain of objects from a root to a tracer.
    """
    if _search(wanted, reach, roots) is None:
        return None
    gc.collect()  # A `WeakKeyDictionary` keeps a value until its dead key has been collected.
    return _search(wanted, reach, roots)


def _search(
    wanted: Callable[[list[Any]], bool], reach: Reach, roots: tuple[object, ...]
) -> tuple[jax.core.Tracer, str] | None:
    modules = [m for m in list(sys.modules.values()) if issubclass(type(m), types.ModuleType)]
    parents: dict[int, object] = {id(sys.modules): None}
    namespaces: set[int] = set()
    shut: set[str] = set()
    for module in modules:
        namespace = object.__getattribute__(module, "__dict__")
        namespaces.add(id(namespace))
        if not reach.enters(namespace):
            parents[id(module)] = parents[id(namespace)] = None
            shut.add(str(namespace.get("__name__")))
    sightings: list[_Sighting] = []  # Kept, so that the second walk meets none of their ids.

    def children(holder: object) -> Iterator[object]:
        referents = [] if type(holder) is _Sighting else _referents(holder, reach.ends)
        for child in referents:
            kind = type(child)
            if id(child) in parents or not gc.is_tracked(child) or issubclass(kind, _CLOSED):
                continue
            if issubclass(kind, jax.core.Tracer):
                sightings.append(_Sighting(child))
                yield sightings[-1]
            elif _home(child) not in shut:
                yield child

    # The function's own surroundings come first: they are small, and give the clearest path.
    for start in (roots, [*modules, contextvars.copy_context()]):
        for item in walk(start, children, parents):
            if len(parents) >= reach.most:
                return None
            if type(item) is _Sighting:
                chain = [item.tracer, *_ancestry(parents[id(item)], parents)][::-1]
                if wanted(chain):
                    return item.tracer, _describe(chain, namespaces)
    return None


class _Sighting(NamedTuple):
    """One way to a tracer. A walk visits an object once, and each holder of a tracer matters."""

    tracer: jax.core.Tracer


def _home(value: object) -> str | None:
    """For a class, or a function that closes over nothing, the module that it is part of."""
    if type(value) is types.FunctionType and not value.__closure__:
        return str(value.__globals__.get("__name__"))
    return str(vars(value).get("__module__")) if issubclass(type(value), type) else None


def _referents(holder: Any, ends: int) -> list[Any]:
    """What `holder` refers to. Of a long container, that many items at each end."""
    # Never a module's C state: in early Python 3.12, listing asyncio's corrupts the interpreter.
    if issubclass(type(holder), types.ModuleType):
        return [object.__getattribute__(holder, "__dict__")]
    if type(holder) in (list, tuple, dict, collections.deque) and len(holder) > 2 * ends:
        items = holder.values() if type(holder) is dict else holder
        with contextlib.suppress(RuntimeError):  # Another thread is changing it.
            return [*itertools.islice(items, ends), *itertools.islice(reversed(items), ends)]
    referents = gc.get_referents(holder)
    del referents[ends:-ends]
    return referents


def _ancestry(value: object, parents: dict[int, object]) -> Iterator[object]:
    while value is not None:
        yield value
        value = parents[id(value)]


def _describe(chain: list[Any], modules: set[int]) -> str:
    """`chain` runs from a root to the tracer. The last named variable on it starts the path."""
    kind, path, suffix = "the object", type(chain[0]).__name__, ""
    for i, holder in enumerate(chain[:-1]):
        child, before = chain[i + 1], chain[i - 1] if i else None
        if isinstance(holder, types.CellType) and i >= 2 and hasattr(chain[i - 2], "__code__"):
            function = chain[i - 2]
            index = next(n for n, cell in enumerate(function.__closure__) if cell is holder)
            kind, path = "the variable", function.__code__.co_freevars[index]
            suffix = f" that {function.__name__} closes over"
        elif type(holder).__name__ == _MEMO and child is not getattr(holder, "__wrapped__", None):
            if child is not vars(holder):
                return f"the memo of `{holder.__qualname__}` (functools.cache)"
        elif isinstance(holder, dict):
            key = next((k for k, v in list(holder.items()) if v is child), "...")
            if id(holder) in modules or getattr(before, "__globals__", None) is holder:
                kind, path, suffix = "the global", key, f" of module {holder.get('__name__')}"
            elif isinstance(before, NamedValues):
                kind, path, suffix = before.kind, key, ""
            elif isinstance(before, type) or getattr(before, "__dict__", None) is holder:
                path += f".{key}"
            else:
                path += f"[{key!r}]"
        elif isinstance(holder, list | tuple | collections.deque):
            path += "".join(f"[{n}]" for n, item in enumerate(holder) if item is child)[:16]
        elif isinstance(holder, types.MethodType) and child is holder.__self__:
            kind, path, suffix = "the attribute", "self", f" of a {type(child).__name__}"
        elif not isinstance(holder, NamedValues):
            path += "".join(f".{name}" for name in _attributes_holding(holder, child))
    return f"{kind} `{path}`{suffix}"


def _attributes_holding(holder: object, child: object) -> list[str]:
    names = [*getattr(holder, "__dict__", ()), *getattr(type(holder), "__slots__", ())]
    return [name for name in names if getattr(holder, name, None) is child][:1]


class NamedValues:
    """Arguments by name, as a root that `find_holder` describes by those names."""

    __slots__ = ("named",)
    kind = "the argument"

    def __init__(self, named: dict[str, object]) -> None:
        self.named = named


class Locals(NamedValues):
    """The variables of a running function, by name."""

    __slots__ = ()
    kind = "the variable"
