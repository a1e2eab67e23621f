"""The specializations that one dispatcher remembers, and how a call finds the likeliest."""

import functools
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax

from safetrain._compile.call import Miss, Signature
from safetrain._compile.programs import USED_LATELY
from safetrain._compile.runnable import NOT_READY, Runnable
from safetrain._compile.specialization import Specialization
from safetrain._types import PyTree

Outline = tuple[tuple[object, object], ...]
"""A cheap guess at the types of a call's leaves. A wrong guess only costs a `Miss`."""

_Index = dict[Hashable, tuple[Specialization, ...]]

# Reentrant, because a garbage collection can run `discard` on a thread that holds the lock. For the
# same reason the values of an index are tuples, which are replaced and never changed.
_LOCK = threading.RLock()


class _Router(NamedTuple):
    """What calls try first if there are several specializations, or none: see `_route`."""

    runnable: Runnable = NOT_READY


class SpecializationCache:
    """Specializations by signature. An entry goes when no call can have its signature again.

    Attributes:
        first: Its `runnable` is what every call tries first.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.first: Specialization | _Router = _Router()
        self._outlines: dict[Specialization, frozenset[Outline]] = {}  # The latest is last.
        self._by_hash: _Index = {}
        self._by_outline: _Index = {}

    def all(self) -> list[Specialization]:
        """From the least recently chosen to the most."""
        return list(self._outlines.copy())

    def get(self, signature: Signature) -> Specialization | None:
        alike = self._by_hash.get(hash(signature), ())
        return next((each for each in alike if each.summary.has_signature(signature)), None)

    def add(self, new: Specialization, leaves: Sequence[object] | None) -> None:
        """Make `new` the latest. It has been called with these `leaves`, if they are given."""
        cache_ref, new_ref = weakref.ref(self), weakref.ref(new)

        def on_death() -> None:
            if (cache := cache_ref()) is not None and (dead := new_ref()) is not None:
                cache.discard(dead)

        new.summary.trees.on_death = on_death
        called = [] if leaves is None else [outline_of(leaves)]
        with _LOCK:
            self._outlines[new] = outlines = self._remove(new).union(called)
            for index, key in self._keys(new, outlines):
                index[key] = (new, *index.get(key, ()))
            if len(self._outlines) > self._limit:
                self._remove(self.all()[0])
            self._set_first()

    def discard(self, old: Specialization) -> None:
        self._remove(old)
        self._set_first()

    def _set_first(self) -> None:
        if len(self._outlines) > 1:
            self.first = _Router(Runnable(functools.partial(_route, self._by_outline)))
        else:
            self.first = next(iter(self.all()), _Router())

    def _remove(self, old: Specialization) -> frozenset[Outline]:
        with _LOCK:
            outlines = self._outlines.pop(old, frozenset())
            for index, key in self._keys(old, outlines):
                index[key] = others = tuple(x for x in index.get(key, ()) if x is not old)
                if not others:
                    index.pop(key, None)
        return outlines

    def _keys(
        self, entry: Specialization, outlines: frozenset[Outline]
    ) -> list[tuple[_Index, Hashable]]:
        by_outline = [(self._by_outline, outline) for outline in outlines]
        return [(self._by_hash, entry.summary.signature_hash), *by_outline]


def _route(by_outline: _Index, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """Try the likeliest specialization alone. JAX is slow to report a wrong one."""
    leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
    if len(by_outline) > 1:
        alike = by_outline.get(outline_of(leaves), ())
    else:
        alike = next(iter(by_outline.copy().values()), ())
    for each in alike:
        if (runnable := each.runnable) is not NOT_READY and each.summary.has_tree(tree):
            on_leaves, runnable.executable.rank = runnable.call_on_leaves, USED_LATELY
            return runnable.call(*args, **kwargs) if on_leaves is None else on_leaves(*leaves)
    raise Miss


def outline_of(leaves: Sequence[object]) -> Outline:
    return tuple([(getattr(x, "shape", None), getattr(x, "dtype", type(x))) for x in leaves])
