"""Data given as a pytree of arrays, with one row for each example."""

import functools
import math
from collections.abc import Iterator

import jax
import numpy as np

from safetrain._support import count_examples, to_numpy
from safetrain._training.chunks import Chunk, Grouping, ShortSteps, check_dtype
from safetrain._training.digests import Digest, of_sample
from safetrain._training.rows import RowReader
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError

# From 512 KiB on, with the batch, XLA's CPU back end splits each gather between threads. Waking
# them takes longer than a small step does.
_TABLE_BYTES = 480 << 10
# Larger data is read for its digest only if the run will read all of it anyway. Sliding windows
# over a memory map can make terabytes.
_ALWAYS_READ_BYTES = 1 << 32


class ArrayData:
    """Cuts arrays into chunks. Only the rows of the current chunk are read.

    Args:
        seed: Determines each epoch's order. With None, the rows keep theirs.
        drop_last: Leave out the last rows of that order, if they do not fill a batch.

    Attributes:
        steps: The number of steps in one epoch.
    """

    def __init__(
        self,
        data: PyTree,
        name: str,
        batch_size: int | None,
        accumulate: int,
        seed: int | None,
        drop_last: bool = False,
    ) -> None:
        self.examples = count_examples(data, name)
        leaves, self._structure = jax.tree.flatten(data)
        self._leaves = [x if isinstance(x, np.ndarray) else to_numpy(x) for x in leaves]
        for leaf in self._leaves:
            check_dtype(leaf, name)
        dropped = self.examples % batch_size if drop_last and batch_size else 0
        self._visited = self.examples - dropped
        if not self._visited:
            raise InvalidArgumentError(
                f"drop_last leaves nothing of {name}, which has {self.examples} examples. Pass a "
                f"batch_size of at most that, in place of {batch_size}."
            )
        self._batch = min(batch_size or self._visited, self._visited)
        self._window = min(self._batch * accumulate, self._visited)  # The rows of a full step.
        self.steps = math.ceil(self._visited / self._window)
        self._short = self._visited % self._window  # The rows of the last step, unless it is full.
        self._row_bytes = sum(x.nbytes for x in self._leaves) // self.examples
        self._cut = batch_size, accumulate, seed, drop_last
        self._seed, self._epoch = seed, -1
        self._readers: list[RowReader] = []

    def first_batch(self) -> PyTree:
        return self.sample_batches()[0]

    def sample_batches(self) -> list[PyTree]:
        """A batch of each shape."""
        sizes = filter(None, (self._batch, self._visited % self._batch))
        return [self._structure.unflatten([np.asarray(x)[:n] for x in self._leaves]) for n in sizes]

    def digest(self, steps: int | None = None) -> Digest:
        """The digest of all of the data, unless it is huge and `steps` end within an epoch."""
        is_huge = self._row_bytes * self.examples > _ALWAYS_READ_BYTES
        if is_huge and steps is not None and steps < self.steps:
            sample = of_sample(self.sample_batches()), self.examples
            return Digest.of(sample, "it is over 4 GiB, and the run reads only a part of it")
        return Digest.of_data(self._leaves)

    def chunks(
        self, epoch: int, step: int, count: int, grouping: Grouping, pause: int | None = None
    ) -> Iterator[Chunk]:
        """The `count` steps from that step of that epoch on. A chunk may span several epochs.

        Args:
            pause: How many steps are usually asked for; by default, an epoch's.
        """
        table = self._table() if grouping.gathers else None
        if table is not None:
            plain = grouping._replace(gathers=False)
            for chunk in self._row_numbers.chunks(epoch, step, count, plain, pause):
                yield chunk._replace(table=table)
            return
        usual = min(pause or self.steps, self.steps - 1) if self._short else pause or self.steps
        capacity = grouping.capacity(self._window * self._row_bytes, usual)
        while count:
            steps, slots = min(capacity, count), capacity
            if grouping.fills:
                steps = min(steps, self.steps - 1 - step) if self._short else steps
                steps, slots = (steps, slots) if steps == slots else (1, 1)
            yield self._chunk(epoch, step, steps, slots, grouping.fills)
            epochs, step = divmod(step + steps, self.steps)
            epoch, count = epoch + epochs, count - steps

    def one_pass(self) -> Iterator[Chunk]:
        """Every step, in a chunk of its own."""
        return self.chunks(0, 0, self.steps, Grouping())

    def _table(self) -> PyTree | None:
        """A copy of small data, padded so that its length does not decide the program."""
        rows = _TABLE_BYTES // max(self._row_bytes, 1)
        if rows < self.examples:
            return None
        tables = [_aligned((rows, *x.shape[1:]), x.dtype) for x in self._leaves]
        for table, leaf in zip(tables, self._leaves, strict=True):
            table[: self.examples], table[self.examples :] = leaf, 0
        return jax.device_put(self._structure.unflatten(tables))

    @functools.cached_property
    def _row_numbers(self) -> "ArrayData":
        return ArrayData(np.arange(self.examples, dtype=np.int32), "data", *self._cut)

    def _chunk(self, epoch: int, step: int, steps: int, slots: int, fills: bool) -> Chunk:
        rows, examples = self._read(epoch, step, steps, slots), np.full(steps, self._window)
        ends = np.arange(self.steps - 1 - step, steps, self.steps)
        examples[ends] = self._short or self._window
        if slots == 1 or fills or not self._short:
            return Chunk(self._groups(rows, examples[0]), examples)
        # As many slots as any chunk needs, so that all run one program.
        sources = np.zeros(math.ceil(slots / self.steps), int)
        places = np.full(slots, -1, np.int32)
        sources[: len(ends)], places[ends] = ends, np.arange(len(ends))
        short = self._groups([x[sources, : self._short] for x in rows], self._short)
        return Chunk(self._groups(rows, self._window), examples, ShortSteps(short, places))

    def _read(self, epoch: int, step: int, steps: int, slots: int) -> list[np.ndarray]:
        """New arrays of shape `(slots, window, ...)`, with one step's rows in each slot."""
        window, done = self._window, 0
        buffers = [_aligned((slots * window, *x.shape[1:]), x.dtype) for x in self._leaves]
        while done < steps:
            count = min(steps - done, self.steps - step)
            start, length = done * window, min(count * window, self._visited - step * window)
            for reader, buffer in zip(self._readers_for(epoch), buffers, strict=True):
                reader.read(step * window, buffer[start : start + length])
                buffer[start + length : start + count * window] = 0
            done, epoch, step = done + count, epoch + 1, 0
        for buffer in buffers:
            buffer[steps * window :] = 0
        return [x.reshape(slots, window, *x.shape[1:]) for x in buffers]

    def _readers_for(self, epoch: int) -> list[RowReader]:
        if epoch != self._epoch:
            order, self._readers = None, []
            if self._seed is not None:
                order = np.arange(self.examples, dtype=np.min_scalar_type(self.examples))
                np.random.default_rng((self._seed, epoch)).shuffle(order)
            self._epoch, self._readers = epoch, [RowReader(leaf, order) for leaf in self._leaves]
        return self._readers

    def _groups(self, rows: list[np.ndarray], size: int) -> list[PyTree]:
        """The first `size` rows of each slot, as full batches and a short one."""
        count, short = divmod(size, self._batch)

        def group(first: int, batches: int, length: int) -> PyTree:
            cut = (x[:, first : first + batches * length] for x in rows)
            shaped = [x.reshape(len(x), batches, length, *x.shape[2:]) for x in cut]
            return self._structure.unflatten(shaped)

        cuts = (0, count, self._batch), (size - short, 1, short)
        return [group(*cut) for cut in cuts if cut[1] and cut[2]]


def _aligned(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> np.ndarray:
    """An empty array that the CPU back end can use without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
