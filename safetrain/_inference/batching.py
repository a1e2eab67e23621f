"""Cut data of any length into batches of one shape. All on the host, where shapes cost nothing."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from safetrain._support import count_examples, difference, empty_error, to_numpy, type_name
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError


def fixed_batches(pieces: Iterable[PyTree], size: int) -> Iterator[tuple[PyTree, int]]:
    """Batches of `size` rows, each with the number of its rows that are not padding."""
    filled, expected = 0, None
    buffers: list[np.ndarray] = []
    for piece in pieces:
        leaves, structure = jax.tree.flatten(piece)
        if leaves and all(getattr(leaf, "shape", ())[:1] == (0,) for leaf in leaves):
            continue
        length, start = count_examples(piece, "data"), 0
        leaves = [to_numpy(leaf) for leaf in leaves]
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(piece)]
        rows = {
            f"a row of data{p}": type_name(x[0, ...]) for p, x in zip(paths, leaves, strict=True)
        }
        expected = expected or rows
        if problem := difference(expected, rows):
            raise InvalidArgumentError(
                f"The batches in data differ: {problem}. Only the leading dimension may vary."
            )
        while start < length:
            if not filled:  # New buffers each time: the device may still be reading the last.
                buffers = [np.empty((size, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
            count = min(size - filled, length - start)
            for buffer, leaf in zip(buffers, leaves, strict=True):
                buffer[filled : filled + count] = leaf[start : start + count]
            filled, start = (filled + count) % size, start + count
            if not filled:
                yield structure.unflatten(buffers), size
    if expected is None:
        raise empty_error("data")
    if filled:
        for buffer in buffers:
            buffer[filled:] = buffer[filled - 1]  # A real row, where zeros could give NaNs.
        yield jax.tree.unflatten(jax.tree.structure(piece), buffers), filled


def gather(
    results: Iterable[tuple[PyTree, int]],
    size: int,
    total: int | None,
    advance: Callable[..., None],
) -> PyTree:
    """Copy the results to the host, one call behind the device, and join them without padding."""
    parts: list[list[np.ndarray]] = []
    done = 0
    # Taking pairs starts the next call before this result is waited for.
    for (result, count), _ in itertools.pairwise(itertools.chain(results, [(None, 0)])):
        leaves, structure = jax.tree.flatten(result)
        if not done:
            _check_rows(result, size)
            if total is not None:
                parts = [[np.empty((total, *x.shape[1:]), x.dtype) for x in leaves]]
        if total is None:
            parts.append([np.asarray(leaf)[:count].copy() for leaf in leaves])
        else:
            for whole, leaf in zip(parts[0], leaves, strict=True):
                whole[done : done + count] = np.asarray(leaf)[:count]
        done += count
        advance(count)
    joined = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    return structure.unflatten(joined)


def _check_rows(result: PyTree, size: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(result):
        if leaf.shape[:1] != (size,):
            raise InvalidArgumentError(
                f"batched needs one row of output for each of the {size} examples, but "
                f"result{jax.tree_util.keystr(path)} has shape {leaf.shape}. Return values for "
                "each example, and reduce them afterwards."
            )
