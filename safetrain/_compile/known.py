"""The specializations that one function remembers, and how a call finds the likeliest."""

import functools
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

from safetrain._compile import cache
from safetrain._compile.budget import USED_LATELY
from safetrain._compile.programs import Executable, Program
from safetrain._compile.signature import Miss, Signature
from safetrain._compile.specialization import Call, Specialization, miss

Entries = tuple[Specialization, ...]

_SPARE_TRACES = 1024  # How many more traces a function keeps than the budget has programs.

# Reentrant, because a collection can run `_remove` on a thread that holds the lock. For the same
# reason the tables' values are tuples, which are replaced and never changed.
_lock = threading.RLock()


class _Choice(NamedTuple):
    """Has what a call needs of a `Specialization`."""

    call: Call
    executable: Executable


_BLANK = Executable()
_NONE = _Choice(miss, _BLANK)


class Known:
    """Specializations by signature. One goes when no call can have its signature again.

    Attributes:
        first: What a call tries first: the only specialization, or a choice among several.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.first: Specialization | _Choice = _NONE
        self._outlines: dict[Specialization, frozenset[Hashable]] = {}  # The latest is last.
        self._by_hash: dict[Hashable, Entries] = {}
        self._by_outline: dict[Hashable, Entries] = {}

    def __len__(self) -> int:
        return len(self._outlines)

    def all(self) -> list[Specialization]:
        """From the least recently chosen to the most."""
        return list(self._outlines.copy())

    def get(self, signature: Signature) -> Specialization | None:
        alike = self._by_hash.get(hash(signature), ())
        return next((each for each in alike if each.has_signature(signature)), None)

    def add(self, new: Specialization, leaves: list[Any] | None) -> None:
        """Make `new` the latest. It has been called with these `leaves`, if they are given."""
        table, entry = weakref.ref(self), weakref.ref(new)

        def on_death() -> None:
            if (known := table()) is not None and (dead := entry()) is not None:
                known.discard(dead)

        new.trees.on_death = on_death
        called = [] if leaves is None else [outline_of(leaves)]
        with _lock:
            self._outlines[new] = outlines = self._remove(new).union(called)
            for index, key in self._places(new, outlines):
                index[key] = (new, *index.get(key, ()))
            if len(self) > self._limit:
                self._remove(self.all()[0])
            self._choose_call()

    def discard(self, old: Specialization | None) -> None:
        if old is not None:
            self._remove(old)
            self._choose_call()

    def _choose_call(self) -> None:
        if len(self) > 1:
            self.first = _Choice(functools.partial(_route, self._by_outline), _BLANK)
        else:
            self.first = next(iter(self.all()), _NONE)

    def _remove(self, old: Specialization) -> frozenset[Hashable]:
        with _lock:
            outlines = self._outlines.pop(old, frozenset())
            for index, key in self._places(old, outlines):
                index[key] = others = tuple(x for x in index.get(key, ()) if x is not old)
                if not others:
                    index.pop(key, None)
        return outlines

    def _places(
        self, entry: Specialization, outlines: frozenset[Hashable]
    ) -> list[tuple[dict[Hashable, Entries], Hashable]]:
        by_outline = [(self._by_outline, outline) for outline in outlines]
        return [(self._by_hash, entry.signature_hash), *by_outline]


class Traces:
    """The traces of one function, over all of its static arguments.

    A trace outlives its program, since a new one might read a global that has changed. Only the
    function's own later traces push it out, and those have read that global anyway.

    Attributes:
        programs: Those for which it has kept JAX's own trace too.
    """

    def __init__(self) -> None:
        self.programs: weakref.WeakSet[Program] = weakref.WeakSet()
        self._oldest_first: weakref.WeakKeyDictionary[Specialization, None]
        self._oldest_first = weakref.WeakKeyDictionary()
        self._used: weakref.WeakSet[Program] = weakref.WeakSet()  # By dropped traces too.

    def add(self, new: Specialization) -> None:
        with _lock:
            self._used.update(filter(None, (new.program, new.part)))
            self._oldest_first.pop(new, None)
            excess = len(self._oldest_first) + 1 - cache.options.max_programs - _SPARE_TRACES
            if excess > 0:
                for old in [each for each in self._oldest_first if each.call is miss][:excess]:
                    del self._oldest_first[old]
                    if old.trees.on_death is not None:
                        old.trees.on_death()
            self._oldest_first[new] = None

    def clear(self) -> None:
        """Forget them, and free their programs unless another living function uses those."""
        for program in list(self._used):
            cache.evict(program)
        for table in (self._used, self.programs, self._oldest_first):
            table.clear()


def _route(by_outline: dict[Hashable, Entries], /, *args: Any, **kwargs: Any) -> Any:
    """Try the likeliest specialization alone. JAX is slow to report a wrong one."""
    leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
    if len(by_outline) > 1:
        alike = by_outline.get(outline_of(leaves), ())
    else:
        alike = next(iter(by_outline.copy().values()), ())
    for each in alike:
        if each.call is not miss and each.has_tree(tree):
            on_leaves, each.executable.rank = each.call_on_leaves, USED_LATELY
            return each.call(*args, **kwargs) if on_leaves is None else on_leaves(*leaves)
    raise Miss


def outline_of(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """A cheap guess at the types of `leaves`. A wrong guess only costs a `Miss`."""
    return tuple([(getattr(x, "shape", None), getattr(x, "dtype", type(x))) for x in leaves])
