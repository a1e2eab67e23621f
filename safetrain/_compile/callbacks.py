"""Lead each call of a shared program to the callbacks of the function that made the call.

The program holds none of them. It takes a ticket as an argument, and passes that to a `Route`.
"""

import contextlib
import dataclasses
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.typing import ArrayLike

from safetrain._types import Function, PyTree

TICKET_DTYPE = np.dtype(np.uint32)


class Callbacks:
    """The callbacks of one trace, each by its place among that trace's numbers."""

    def __init__(self, by_place: dict[int, Function]) -> None:
        self.by_place = by_place
        self.ticket = np.array(next(_tickets) % 2**32, TICKET_DTYPE)
        _by_ticket[int(self.ticket)] = self

    def during(self, call: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Call a program, and outlive its run, even if the function is dropped before that ends."""
        result, done = call(*args, **kwargs)
        if not done.is_ready():
            try:
                _waiter.submit(self._live_until, done)
            except RuntimeError:  # Python is exiting.
                self._live_until(done)
        return result

    def _live_until(self, done: jax.Array) -> None:
        with contextlib.suppress(Exception):  # The call's results report any failure.
            done.block_until_ready()


@dataclasses.dataclass(frozen=True)
class Route:
    """What a shared program calls in place of a callback. JAX refers to it weakly."""

    place: int

    def __call__(self, ticket: ArrayLike, *args: ArrayLike) -> PyTree:
        return _by_ticket[int(np.asarray(ticket))].by_place[self.place](*args)


_tickets = itertools.count()
_by_ticket: weakref.WeakValueDictionary[int, Callbacks] = weakref.WeakValueDictionary()
# Not a hook of the garbage collector: asking an array from there can crash Python 3.11.
_waiter = ThreadPoolExecutor(1, "safetrain-callbacks")
