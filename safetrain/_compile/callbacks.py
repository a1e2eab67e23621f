"""Lead each call of a shared program to the callbacks of the function that made the call.

The program holds none of them. It takes a ticket as an argument, and passes that to a `Route`.
"""

import gc
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

TICKET_DTYPE = np.dtype(np.uint32)


class Callbacks:
    """The callbacks of one trace, each by its place among that trace's numbers."""

    def __init__(self, by_place: dict[int, Callable[..., Any]]) -> None:
        self.by_place = by_place
        self.ticket = np.array(next(_tickets) % 2**32, TICKET_DTYPE)
        _by_ticket[int(self.ticket)] = self

    def during(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a program, and outlive its run, even if the function is dropped before that ends."""
        result, done = call(*args, **kwargs)
        _running[id(done)] = done, self
        _release_finished()
        if _running and _release_finished not in gc.callbacks:
            gc.callbacks.append(_release_finished)
        return result


class Route(NamedTuple):
    """What a shared program calls in place of a callback."""

    place: int

    def __call__(self, ticket: Any, *args: Any) -> Any:
        return _by_ticket[int(np.asarray(ticket))].by_place[self.place](*args)


_tickets = itertools.count()
_by_ticket: weakref.WeakValueDictionary[int, Callbacks] = weakref.WeakValueDictionary()
_running: dict[int, tuple[Any, Callbacks]] = {}


def _release_finished(*_: object) -> None:
    for key, (done, _callbacks) in _running.copy().items():
        if done.is_deleted() or done.is_ready():
            _running.pop(key, None)
