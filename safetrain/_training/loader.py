"""Data given as an iterable of batches, which chooses its own order."""

import ast
import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from safetrain._support import count_examples, empty_error
from safetrain._training.chunks import Chunk, check_dtype
from safetrain._training.digests import of_data
from safetrain.errors import InvalidArgumentError


class Loader:
    """Reads a loader pass by pass, and never further than the steps that were asked for.

    Attributes:
        steps: In one pass, if the loader has a length. Only a guess, for the progress bar.
        is_one_shot: It is an iterator, and has one pass.
        ended: The last call of `chunks` met the end of a pass.
        opened_at: Its `position` when it was given to us.
    """

    examples = None

    def __init__(self, data: Any, name: str, accumulate: int) -> None:
        self._data, self._name, self._accumulate = data, name, accumulate
        self.is_one_shot, self.ended = isinstance(data, Iterator), False
        self._ranks: Any = None
        self.steps: int | None = None
        with contextlib.suppress(TypeError):
            self.steps = math.ceil(len(data) / accumulate)
        self._iterator: Iterator[Any] | None = iter(data)
        self._step, self._exhausted, self.opened_at = 0, False, self.position()
        self._peeked = self._take(1)  # So that empty data is refused before any training.
        if not self._peeked:
            raise empty_error(name)

    def first_batch(self) -> Any:
        """Until the first call of `chunks` or `seek`."""
        return self._peeked[0]

    def digest(self) -> int:
        """Of all of a list. Any other loader shows only its first batch and its length."""
        if type(self._data) is list:
            return of_data(jax.tree.leaves(self._data))
        length = [] if self.steps is None or self.is_one_shot else [np.array([self.steps])]
        return of_data(jax.tree.leaves((self._peeked, length)))

    def position(self) -> str | None:
        """Where it is, as a Python literal, if it can say so as Grain's iterators do."""
        holder: Any = next((x for x in (self._data, self._iterator) if _saves_position(x)), None)
        if holder is None:
            return None
        leaves, tree = jax.tree.flatten(holder.get_state())
        text = repr(tree.unflatten([x.item() if isinstance(x, np.generic) else x for x in leaves]))
        try:
            ast.literal_eval(text)
        except (SyntaxError, ValueError):  # Skipping batches leads to the same place.
            return None
        return text

    def seek(self, position: str, step: int) -> bool:
        """Go to `position`, which is that step of a pass, if the loader can."""
        if _saves_position(self._data):
            self._data.set_state(ast.literal_eval(position))
            self._iterator = iter(self._data)
        elif _saves_position(iterator := iter(self._data)):
            iterator.set_state(ast.literal_eval(position))  # type: ignore[attr-defined]
            self._iterator = iterator
        else:
            return False
        self._step, self._peeked = step, []
        return True

    def chunks(self, step: int, count: int | None) -> Iterator[Chunk]:
        """The `count` steps from that step of the pass on, or as many as it has left."""
        if self._iterator is None:
            self._iterator, self._step = iter(self._data), 0
        self.ended = False
        while count is None or self._step < step + count:
            window = [self._peeked.pop()] if self._peeked else []
            window += self._take(self._accumulate - len(window))
            if not window:
                self._iterator, self._exhausted, self.ended = None, False, True
                return
            self._step += 1
            if self._step > step:
                runs = itertools.groupby(window, lambda x: [y.shape for y in jax.tree.leaves(x)])
                groups = [jax.tree.map(_stack, *run) for _, run in runs]
                examples = sum(len(jax.tree.leaves(batch)[0]) for batch in window)
                yield Chunk(groups, np.array([examples]))

    def one_pass(self) -> Iterator[Chunk]:
        chunks = self.chunks(0, None)
        if (first := next(chunks, None)) is None:
            raise self.empty_again_error()
        return itertools.chain(iter([first]), chunks)

    def empty_again_error(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._name} is empty on its second pass, like a one-shot iterator. Its __iter__ "
            "must start again from the first batch."
        )

    def _take(self, count: int) -> list[Any]:
        # Not `islice`, which would call `iter` on the iterator. Some start again when it does.
        batches: list[Any] = []
        while self._iterator is not None and not self._exhausted and len(batches) < count:
            try:
                batches.append(self._checked(next(self._iterator)))
            except StopIteration:  # Asked again, some would begin their next pass.
                self._exhausted = True
        return batches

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
                check_dtype(leaf, self._name)
        if ranks != self._ranks:
            raise InvalidArgumentError(
                f"The batches of {self._name} differ in their tree or ranks: {self._ranks}, then "
                f"{ranks}. A list is read as batches; pass whole arrays as a tuple, (x, y)."
            )
        return batch


def _saves_position(loader: Any) -> bool:
    return hasattr(loader, "get_state") and hasattr(loader, "set_state")


def _stack(*arrays: Any) -> Any:
    if len(arrays) == 1:
        return arrays[0].reshape(1, 1, *arrays[0].shape)
    return (jax.numpy if isinstance(arrays[0], jax.Array) else np).stack(arrays)[None]
