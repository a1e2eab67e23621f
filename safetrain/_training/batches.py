"""Turn the user's data into chunks: the batches of one or more steps, for one dispatch."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from safetrain._support import check_count, count_examples, empty_error, is_loader
from safetrain._training.rows import Rows
from safetrain.errors import InvalidArgumentError

_CHUNK_BYTES = 1 << 20


class Chunk(NamedTuple):
    """The data of `steps` optimizer steps, each of `examples` examples.

    Each leaf of each group has the shape `(capacity, batches, batch size, ...)`. Slots past `steps`
    are never read; they let a part-filled chunk run the same program as a full one.
    """

    groups: list[Any]
    steps: int
    examples: int


class Arrays:
    """Data given as a pytree of arrays. Only the rows of the current chunk are read."""

    def __init__(self, data: Any, name: str, batch_size: int | None, accumulate: int) -> None:
        self.examples = count_examples(data, name)
        leaves, self._structure = jax.tree.flatten(data)
        self._leaves = [x if isinstance(x, np.ndarray) else np.asarray(x) for x in leaves]
        for leaf in self._leaves:
            _check_dtype(leaf, name)
        self._batch = min(batch_size or self.examples, self.examples)
        self._window = min(self._batch * accumulate, self.examples)
        self.steps: int | None = math.ceil(self.examples / self._window)

    def chunks(self, start: int, shuffle: Any, most: int, pause: int | None) -> Iterator[Chunk]:
        """One epoch's chunks from step `start` on.

        Args:
            shuffle: A seed for the order, or None to keep it.
            most: The most steps that a chunk may hold.
            pause: End a chunk at each multiple of this many steps.
        """
        size, full = self._window, self.examples // self._window
        order = None
        if shuffle is not None:
            order = np.arange(self.examples, dtype=np.min_scalar_type(self.examples))
            np.random.default_rng(shuffle).shuffle(order)
        step_bytes = size * sum(x.nbytes for x in self._leaves) // self.examples
        capacity = 1
        if full > 1:
            capacity = max(1, min(most, _CHUNK_BYTES // max(step_bytes, 1)))
        step, readers = start, [Rows(leaf, order) for leaf in self._leaves]
        while step * size < self.examples:
            steps = min(capacity, full - step, pause - step % pause if pause else capacity) or 1
            end = min((step + steps) * size, self.examples)
            rows = [reader.read(step * size, end) for reader in readers]
            yield self._chunk(rows, steps, capacity if step < full else 1)
            step += steps

    def _chunk(self, rows: list[np.ndarray], steps: int, capacity: int) -> Chunk:
        examples = len(rows[0]) // steps
        count, short = divmod(examples, self._batch)

        def group(first: int, batches: int, size: int) -> Any:
            leaves = []
            for array in rows:
                shape = array.shape[1:]
                part = array.reshape(steps, examples, *shape)[:, first : first + batches * size]
                leaves.append(np.empty((capacity, batches, size, *shape), array.dtype))
                leaves[-1][:steps], leaves[-1][steps:] = (
                    part.reshape(steps, batches, size, *shape),
                    0,
                )
            return self._structure.unflatten(leaves)

        cuts = (0, count, self._batch), (examples - short, 1, short)
        return Chunk([group(*cut) for cut in cuts if cut[1] and cut[2]], steps, examples)


class Loader:
    """Data given as an iterable of batches, which chooses its own order."""

    examples = None

    def __init__(self, data: Any, name: str, accumulate: int, epochs: int) -> None:
        if isinstance(data, Iterator) and epochs > 1:
            raise InvalidArgumentError(
                f"{name} is a one-shot iterator, which would be empty after the first of "
                f"{epochs} epochs. Pass a list, or an object that can be iterated again."
            )
        self._data, self._name, self._accumulate = data, name, accumulate
        self._ranks: Any = None
        try:
            self.steps: int | None = math.ceil(len(data) / accumulate)
        except TypeError:
            self.steps = None
        self._opened = [self._open()]  # So that empty data is refused before any training.

    def _open(self) -> Iterator[Any]:
        batches = map(self._checked, self._data)
        first = list(itertools.islice(batches, 1))
        if first:
            return itertools.chain(iter([first.pop()]), batches)
        if self._ranks is None:
            raise empty_error(self._name)
        raise InvalidArgumentError(
            f"{self._name} is empty on its second pass, like a one-shot iterator. Its __iter__ "
            "must start again from the first batch."
        )

    def _checked(self, batch: Any) -> Any:
        count_examples(batch, f"a batch of {self._name}")
        # Copied, because a loader may refill its buffer while the device is still reading it.
        batch = jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else np.asarray(x).copy(), batch
        )
        ranks = jax.tree.structure(batch), [x.ndim for x in jax.tree.leaves(batch)]
        if self._ranks is None:
            self._ranks = ranks
            for leaf in jax.tree.leaves(batch):
                _check_dtype(leaf, self._name)
        if ranks != self._ranks:
            raise InvalidArgumentError(
                f"The batches of {self._name} differ in their tree or ranks: {self._ranks}, then "
                f"{ranks}. A list is read as batches; pass whole arrays as a tuple, (x, y)."
            )
        return batch

    def chunks(self, start: int, shuffle: Any, most: int, pause: int | None) -> Iterator[Chunk]:
        batches = self._opened.pop() if self._opened else self._open()
        batches = itertools.islice(batches, start * self._accumulate, None)
        while window := list(itertools.islice(batches, self._accumulate)):
            runs = itertools.groupby(
                window, lambda batch: [x.shape for x in jax.tree.leaves(batch)]
            )
            groups = [jax.tree.map(_stack, *run) for _, run in runs]
            yield Chunk(groups, 1, sum(len(jax.tree.leaves(batch)[0]) for batch in window))


def _stack(*arrays: Any) -> Any:
    if len(arrays) == 1:
        return arrays[0].reshape(1, 1, *arrays[0].shape)
    return (jax.numpy if isinstance(arrays[0], jax.Array) else np).stack(arrays)[None]


def _check_dtype(leaf: Any, name: str) -> None:
    if getattr(leaf.dtype, "kind", "") in tuple("OSUMm"):
        raise InvalidArgumentError(
            f"{name} has an array of dtype {leaf.dtype}. Encode it as numbers."
        )


def open_data(
    data: Any, name: str, batch_size: int | None, accumulate: int, epochs: int
) -> Arrays | Loader:
    """A list is a list of batches, unless it is a list of arrays and `batch_size` is given."""
    if batch_size is not None:
        check_count("batch_size", batch_size)
    columns = batch_size is not None and isinstance(data, list)
    columns = columns and all(hasattr(item, "shape") for item in data)
    if is_loader(data) or (isinstance(data, list) and not columns):
        return Loader(data, name, accumulate, epochs)
    return Arrays(data, name, batch_size, accumulate)
