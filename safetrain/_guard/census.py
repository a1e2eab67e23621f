"""Find the living tracers without a walk over the heap.

A new tracer is in one of the collector's young generations, which are small. While anyone is
watching, we take a weak reference to each tracer that a collection is about to make old.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterator

from jax.core import Tracer

from safetrain._heap import tracked_objects

_watchers: list[None] = []
_promoted = weakref.WeakValueDictionary[int, Tracer]()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    _add_watcher()
    try:
        yield
    finally:
        _watchers.pop()


@functools.cache
def watch_for_good() -> None:
    """For a caller that comes after the trace. This finds the tracers that are old already."""
    _add_watcher()
    _note(_tracers_in(0, 1, 2))


def living_tracers() -> list[Tracer]:
    """All tracers that were made since the watch began and still exist, and perhaps others."""
    young = _tracers_in(0, 1)  # First, since a collection may run in between.
    return young + [x for ref in _promoted.valuerefs() if (x := ref()) is not None]


def _add_watcher() -> None:
    _watchers.append(None)
    if _before_collection not in gc.callbacks:
        gc.callbacks.append(_before_collection)


def _before_collection(phase: str, info: dict[str, int]) -> None:
    if _watchers and phase == "start" and info["generation"]:
        _note(_tracers_in(0, 1))


def _note(tracers: list[Tracer]) -> None:
    for tracer in tracers:
        _promoted[id(tracer)] = tracer


def _tracers_in(*generations: int) -> list[Tracer]:
    subclasses: list[type] = [Tracer]
    for kind in subclasses:
        subclasses += kind.__subclasses__()
    return tracked_objects(set(subclasses[1:]), generations)
