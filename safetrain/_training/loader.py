"""Data given as an iterable of batches, which chooses its own order."""

import ast
import contextlib
import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from safetrain._support import count_examples, empty_error
from safetrain._training.chunks import Chunk, check_dtype
from safetrain._training.digests import Digest, of_sample
from safetrain._training.history import Progress
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError

# A loader object outlives a fit, and the next fit must know how far it has been read. So for the id
# of each that a fit with checkpoints has read, this holds the next `left_by` and `left_at`.
_left: dict[int, tuple[str, int | None, weakref.ref[object]]] = {}
_NEVER_READ: tuple[str | None, int | None, object] = None, None, None


class LoaderData:
    """Reads a loader pass by pass, and never further than the steps that were asked for.

    Attributes:
        steps: The steps in one pass, if the loader has a length. It is only a guess.
        is_list: The loader is a plain list, so all of it can be seen, and every pass is the same.
        is_one_shot: The loader is an iterator, and has one pass.
        left_by: The checkpoint directory of the last fit that read this same loader object.
        left_at: The steps that that fit had taken, if it had read no further batch.
        may_rewind_early: The loader may finish its pass, and report the start of the next one,
            while the batches of a short last step are collected.
        ended: `chunks` met the end of a pass. Whoever acts on that clears it.
    """

    def __init__(self, data: Any, name: str, accumulate: int) -> None:
        self._data, self._name, self._accumulate = data, name, accumulate
        self.is_list, self.is_one_shot = type(data) is list, isinstance(data, Iterator)
        self.left_by, self.left_at, _ = _left.pop(id(data), _NEVER_READ)
        self.may_rewind_early = accumulate > 1 and _saves_position(data) and not self.is_one_shot
        self._ranks: tuple[jax.tree_util.PyTreeDef, list[int]] | None = None
        self.ended = self._exhausted = False
        self.steps: int | None = None
        with contextlib.suppress(TypeError):
            self.steps = math.ceil(len(data) / accumulate)
        self._iterator: Iterator[PyTree] | None = None  # None between two passes.
        self._step = 0  # The steps that have been read in this pass.
        self._bookmark: tuple[str | None, int] = None, 0
        self._peeked: list[PyTree] = []
        if self.peek() is None:  # So that empty data is refused before any training.
            raise empty_error(name)

    def peek(self) -> PyTree | None:
        """The next batch, which is kept for its step. None at the end of a pass."""
        self._open_pass()
        self._peeked = self._peeked or self._take(1)
        return self._peeked[0] if self._peeked else None

    def leave(self, directory: str, progress: Progress | None = None) -> None:
        """Tell the next fit that is given this loader whether it stands at `progress`."""
        key, steps = id(self._data), None
        if progress is not None and self._step == progress.step_in_epoch and not self._peeked:
            steps = progress.steps
        with contextlib.suppress(TypeError):  # Not every type has weak references.
            _left[key] = directory, steps, weakref.ref(self._data, lambda _: _left.pop(key, None))

    def first_batch(self) -> PyTree:
        """The first batch, which is there until the first step has been read."""
        return self._peeked[0]

    def sample_batches(self) -> list[PyTree]:
        """Of a list, a batch of each shape. Any other loader shows only its first."""
        batches = self._data if self.is_list else self._peeked
        by_shape = {tuple(map(np.shape, jax.tree.leaves(batch))): batch for batch in batches}
        return list(map(self._checked, by_shape.values()))

    def digest(self, steps: int | None = None) -> Digest:
        """The digest of all of a list, or of any other loader's first batch and length."""
        if self.is_list:
            return Digest.of_data(jax.tree.leaves(self._data))
        length = [] if self.steps is None or self.is_one_shot else [np.array([self.steps])]
        return Digest(of_sample((self._peeked, length)), "it is a loader")

    def bookmark(self, step: int) -> tuple[str | None, int]:
        """The latest position that is known at or before that step of the pass, and its step.

        A position is a Python literal, from a loader that can give one as Grain's iterators do.
        """
        if self._step == step and not self._peeked and not self._exhausted:
            self._bookmark = _position(self._data) or _position(self._iterator), step
        return self._bookmark

    def seek(self, position: str | None, passes: int, step: int) -> bool:
        """Go to `position`, which is that step after so many `passes`, if the loader can."""
        if position is not None and _saves_position(self._data):
            self._end_pass()  # First, since a generator may change the loader as it is closed.
            self._data.set_state(ast.literal_eval(position))
            if step:
                self._open_pass()
        elif _saves_position(self._iterator) and (position is not None or not step):
            for _ in range(passes):
                self.skip_pass()
            if position is None:
                return True
            iterator: Any = self._open_pass()
            iterator.set_state(ast.literal_eval(position))
        else:
            return False
        self._step, self._peeked, self._bookmark = step, [], (position, step)
        return True

    def stand_at(self, step: int) -> None:
        """Count the loader's next batches as those of that step of the pass."""
        self._step, self._bookmark = step, (self._bookmark[0], step)

    def skip_pass(self) -> None:
        """End this pass. Its batches are read only if that could change the later passes."""
        iterator = self._open_pass()
        if not self.is_list and not _saves_position(iterator):
            while self._take(1):
                pass
        self._end_pass()

    def chunks(self, count: int | None) -> Iterator[Chunk]:
        """The next `count` steps, or as many as the pass has left."""
        self.ended = False
        for _ in itertools.count() if count is None else range(count):
            self._open_pass()
            self._step += 1  # Before reading, so that an interrupted step leaves no bookmark.
            window = [self._peeked.pop()] if self._peeked else []
            window += self._take(self._accumulate - len(window))
            if not window:
                self._end_pass(ended=True)
                return
            runs = itertools.groupby(window, lambda x: [y.shape for y in jax.tree.leaves(x)])
            groups = [jax.tree.map(_stack, *run) for _, run in runs]
            examples = sum(len(jax.tree.leaves(batch)[0]) for batch in window)
            yield Chunk(groups, np.array([examples]))

    def one_pass(self) -> Iterator[Chunk]:
        chunks = self.chunks(None)
        if (first := next(chunks, None)) is None:
            raise self.empty_again_error()
        return itertools.chain(iter([first]), chunks)

    def _open_pass(self) -> Iterator[PyTree]:
        """The iterator of the current pass, which begins here if the last pass has ended."""
        if self._iterator is None:
            # Until `iter` has returned the loader is at no step, in case of an interrupt.
            self._step, self._bookmark = -1, (_position(self._data), 0)
            self._iterator = iter(self._data)
            self._bookmark = self._bookmark[0] or _position(self._iterator), 0
            self._step, self._exhausted = 0, False
        return self._iterator

    def _end_pass(self, ended: bool = False) -> None:
        self.ended, self._step, self._exhausted, self._peeked = ended, 0, False, []
        self._iterator = None

    def empty_again_error(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._name} is empty on its second pass, like a one-shot iterator. Its __iter__ "
            "must start again from the first batch."
        )

    def _take(self, count: int) -> list[PyTree]:
        # Not `islice`, which would call `iter` on the iterator. Some loaders then start again.
        batches: list[PyTree] = []
        while self._iterator is not None and not self._exhausted and len(batches) < count:
            try:
                batches.append(self._checked(next(self._iterator)))
            except StopIteration:  # Asked again, some loaders would begin their next pass.
                self._exhausted = True
        return batches

    def _checked(self, batch: PyTree) -> PyTree:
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


def _saves_position(loader: object) -> bool:
    return hasattr(loader, "get_state") and hasattr(loader, "set_state")


def _position(loader: Any) -> str | None:
    if not _saves_position(loader):
        return None
    leaves, tree = jax.tree.flatten(loader.get_state())
    text = repr(tree.unflatten([x.item() if isinstance(x, np.generic) else x for x in leaves]))
    try:
        ast.literal_eval(text)
    except (SyntaxError, ValueError):  # Skipping batches leads to the same place.
        return None
    return text


def _stack(*arrays: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """One leaf of the batches of a step, with the shape that it has in a `Chunk`."""
    if len(arrays) == 1:
        return arrays[0].reshape(1, 1, *arrays[0].shape)
    return (jax.numpy if isinstance(arrays[0], jax.Array) else np).stack(arrays)[None]
