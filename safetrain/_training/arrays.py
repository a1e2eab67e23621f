"""Data given as a pytree of arrays, with one row for each example."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from safetrain._support import count_examples
from safetrain._training.chunks import Chunk, Grouping, check_dtype
from safetrain._training.digests import of_data
from safetrain._training.rows import Rows


class Arrays:
    """Cuts arrays into chunks. Only the rows of the current chunk are read.

    Args:
        seed: Determines each epoch's order. With None, the rows keep theirs.

    Attributes:
        steps: In one epoch.
    """

    def __init__(
        self, data: Any, name: str, batch_size: int | None, accumulate: int, seed: int | None
    ) -> None:
        self.examples = count_examples(data, name)
        leaves, self._structure = jax.tree.flatten(data)
        self._leaves = [x if isinstance(x, np.ndarray) else np.asarray(x) for x in leaves]
        for leaf in self._leaves:
            check_dtype(leaf, name)
        self._batch = min(batch_size or self.examples, self.examples)
        self._window = min(self._batch * accumulate, self.examples)
        self.steps = math.ceil(self.examples / self._window)
        self._seed, self._epoch = seed, -1
        self._readers: list[Rows] = []

    def first_batch(self) -> Any:
        return self._structure.unflatten([np.asarray(x[: self._batch]) for x in self._leaves])

    def digest(self) -> int:
        return of_data(self._leaves)

    def capacity(self, grouping: Grouping, pause: int | None) -> int:
        """The steps in a full chunk, if `chunks` is usually asked for `pause` steps or an epoch."""
        full, pause = self.examples // self._window, pause or self.steps
        step_bytes = self._window * sum(x.nbytes for x in self._leaves) // self.examples
        return grouping.capacity(step_bytes, pause if full == self.steps else min(pause, full))

    def chunks(
        self, epoch: int, step: int, count: int, capacity: int = 1, fills: bool = False
    ) -> Iterator[Chunk]:
        """The `count` steps from that step of that epoch on. A chunk may span several epochs."""
        full, short = divmod(self.examples, self._window)
        while count:
            if step < full:
                steps = min(capacity, count, full - step if short else count)
                steps, slots = (1, 1) if fills and steps < capacity else (steps, capacity)
                size = self._window
            else:
                steps, slots, size = 1, 1, short
            rows = self._read(epoch, step * self._window, steps * size, slots * size)
            yield Chunk(self._groups(rows, slots, size), steps, size)
            epochs, step = divmod(step + steps, self.steps)
            epoch, count = epoch + epochs, count - steps

    def one_pass(self) -> Iterator[Chunk]:
        """Every step, in a chunk of its own."""
        return self.chunks(0, 0, self.steps)

    def _read(self, epoch: int, start: int, count: int, room: int) -> list[np.ndarray]:
        """New arrays of `room` rows, of which the first `count` are filled."""
        buffers = [_aligned((room, *x.shape[1:]), x.dtype) for x in self._leaves]
        filled = 0
        while filled < count:
            length = min(count - filled, self.examples - start)
            for reader, buffer in zip(self._readers_for(epoch), buffers, strict=True):
                reader.read(start, buffer[filled : filled + length])
            filled, epoch, start = filled + length, epoch + 1, 0
        for buffer in buffers:
            buffer[count:] = 0
        return buffers

    def _readers_for(self, epoch: int) -> list[Rows]:
        if epoch != self._epoch:
            order, self._readers = None, []
            if self._seed is not None:
                order = np.arange(self.examples, dtype=np.min_scalar_type(self.examples))
                np.random.default_rng((self._seed, epoch)).shuffle(order)
            self._epoch, self._readers = epoch, [Rows(leaf, order) for leaf in self._leaves]
        return self._readers

    def _groups(self, rows: list[np.ndarray], slots: int, size: int) -> list[Any]:
        """Steps of `size` rows, as their full batches and their short one."""
        count, short = divmod(size, self._batch)

        def group(first: int, batches: int, length: int) -> Any:
            parts = (x.reshape(slots, size, *x.shape[1:]) for x in rows)
            cut = (x[:, first : first + batches * length] for x in parts)
            shaped = [x.reshape(slots, batches, length, *x.shape[2:]) for x in cut]
            return self._structure.unflatten(shaped)

        cuts = (0, count, self._batch), (size - short, 1, short)
        return [group(*cut) for cut in cuts if cut[1] and cut[2]]


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An empty array that the CPU back end can use without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
