"""`safetrain.pad_to_bucket`. All on the host, where a new shape costs nothing."""

import numbers
from collections.abc import Iterable

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from safetrain._support import check_count, is_array, refuse_masked, to_numpy
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError

_SHORTEST = 8


def pad_to_bucket(
    batch: PyTree, axis: int = 1, *, buckets: Iterable[int] | None = None, value: ArrayLike = 0
) -> tuple[PyTree, NDArray[np.bool_]]:
    """Pad the end of one axis to one of a few lengths, so that a function compiles few times.

    Args:
        batch: An array, a list of rows of any lengths, or a dict, tuple or other pytree of those.
            A list is always read as rows, which may be pytrees too. Leaves that lack `axis`, such
            as one label for each row, are not padded. The others must agree in their lengths.
        axis: Of the result, whose axis 0 counts the rows.
        buckets: The lengths to choose from. By default, the powers of two from 8.
        value: What to pad with.

    Returns:
        `batch` in NumPy arrays, padded to the shortest bucket that fits, and a boolean mask that is
        True where there is data. The mask has the arrays' axes up to and including `axis`.

    Examples:
        >>> import safetrain
        >>> tokens, mask = safetrain.pad_to_bucket([[5, 6, 7], [8]], buckets=(4, 16))
        >>> tokens.tolist(), mask.sum(1).tolist()
        ([[5, 6, 7, 0], [8, 0, 0, 0]], [3, 1])
    """
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise InvalidArgumentError(f"axis must be an integer, but is {axis!r}.")
    paths, tree = jax.tree.flatten_with_path(_as_columns(batch))
    leaves = [leaf for _, leaf in paths]
    columns = {
        i: _Column(leaf, "batch" + jax.tree_util.keystr(path))
        for i, (path, leaf) in enumerate(paths)
        if isinstance(leaf, _RowsOfLeaf) or (is_array(leaf) and leaf.ndim > max(axis, 0))
    }
    axis = _counted_from_the_front(int(axis), list(columns.values()))
    to_pad = [column for column in columns.values() if column.ndim > axis]
    if not to_pad:
        raise InvalidArgumentError(
            f"batch has no array with an axis {axis}. For one sequence, pass axis=0. For rows, "
            "pass a list of them, since a tuple is read as several arrays."
        )
    lengths = _common_lengths(to_pad, axis)
    size = _bucket(int(lengths.max(initial=0)), buckets)
    for i, column in columns.items():
        leaves[i] = column.padded(axis, size, value)
    shapes = {leaves[i].shape[: axis + 1] for i in columns if columns[i].ndim > axis}
    # Where the arrays differ before `axis`, the mask broadcasts.
    shape = [sizes[0] if len(set(sizes)) == 1 else 1 for sizes in zip(*shapes, strict=True)]
    if len(set(lengths.tolist())) <= 1:
        lengths = np.array([lengths.max(initial=0)])
    mask = np.arange(size) < lengths.reshape(-1, *[1] * axis)
    return tree.unflatten(leaves), np.broadcast_to(mask, shape).copy()


class _RowsOfLeaf(tuple):
    """One leaf of each row. To JAX, a subclass of `tuple` is itself a leaf."""


def _as_columns(batch: PyTree) -> PyTree:
    """`batch`, with each list of rows as one row's tree, whose leaves are `_RowsOfLeaf`."""

    def is_list(node: object) -> bool:
        return isinstance(node, list)

    def convert(node: PyTree) -> PyTree:
        if isinstance(node, np.ndarray) and node.dtype == object and node.ndim == 1:
            node = list(node)  # How NumPy and pandas hold ragged rows.
        if isinstance(node, range):
            node = list(node)
        if not is_list(node):
            return np.asarray(node) if hasattr(node, "__array__") and not is_array(node) else node
        if not node:
            raise InvalidArgumentError("batch has a list without rows. Pass at least one row.")
        if all(
            isinstance(row, list | tuple | range) and all(map(np.isscalar, row)) for row in node
        ):
            return _RowsOfLeaf(node)
        try:
            return jax.tree.map(lambda *rows: _RowsOfLeaf(rows), *node, is_leaf=is_list)
        except ValueError as error:
            raise InvalidArgumentError(
                f"The rows of batch differ in their structure: {error} Give each the same keys."
            ) from None

    if jax.tree_util.all_leaves([batch]) and hasattr(batch, "keys"):  # A tokenizer's result.
        batch = dict(batch)
    return jax.tree.map(convert, batch, is_leaf=is_list)


class _Column:
    """One array of the result, in blocks along axis 0: one for each row, or one in all."""

    def __init__(self, leaf: _RowsOfLeaf | ArrayLike, name: str) -> None:
        self.name = name
        if isinstance(leaf, _RowsOfLeaf):
            self._blocks = [_on_host(row, name)[None] for row in leaf]
            # NumPy makes floats of an empty list, which must not decide the dtype.
            filled = [block for block in self._blocks if block.size] or self._blocks
        else:
            self._blocks = filled = [_on_host(leaf, name)]
        self.ndim = filled[0].ndim
        self._dtype = np.result_type(*{block.dtype for block in filled})
        self._shape = sum(map(len, self._blocks)), *filled[0].shape[1:]

    def lengths(self, axis: int) -> NDArray[np.int_]:
        """The length of each row along `axis`."""
        if axis == 0:
            return np.array(self._shape[:1])
        sizes = [block.shape[axis] if block.ndim > axis else 0 for block in self._blocks]
        return np.repeat(sizes, list(map(len, self._blocks)))

    def padded(self, axis: int, size: int, value: ArrayLike) -> np.ndarray:
        shape = list(self._shape)
        if self.ndim > axis:
            shape[axis] = size
            result = np.full(shape, _filling(value, self._dtype, self.name))
        else:
            result = np.empty(shape, self._dtype)
        start = 0
        for block in self._blocks:
            others = [i for i in range(1, self.ndim) if i != axis]
            fits = block.ndim == self.ndim and all(block.shape[i] == shape[i] for i in others)
            if fits:
                result[start : start + len(block), *map(slice, block.shape[1:])] = block
            elif block.size or axis != 1:
                raise InvalidArgumentError(
                    f"The rows of {self.name} differ in more than axis {axis} of the result: one "
                    f"has shape {self._shape[1:]}, and row {start} has {block.shape[1:]}. Pad the "
                    "axis that varies. For arrays that are not rows, use a tuple, not a list."
                )
            start += len(block)
        return result


def _on_host(value: ArrayLike, name: str) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise InvalidArgumentError(
            f"{name} is a tracer, so its length is already part of a program. Call pad_to_bucket "
            "before the jitted function, not inside it."
        )
    refuse_masked(value, name)
    try:
        return to_numpy(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{name} does not make a NumPy array: {error} Only one axis may vary, by row."
        ) from None


def _counted_from_the_front(axis: int, columns: list[_Column]) -> int:
    if axis >= 0:
        return axis
    ranks = {column.ndim for column in columns}
    if len(ranks) != 1 or min(ranks) < -axis:
        raise InvalidArgumentError(
            f"axis={axis} is not one axis of the arrays in batch, whose ranks are {sorted(ranks)}. "
            "Count it from the front."
        )
    return axis + min(ranks)


def _common_lengths(columns: list[_Column], axis: int) -> NDArray[np.int_]:
    first = columns[0].lengths(axis)
    for column in columns[1:]:
        if not np.array_equal(other := column.lengths(axis), first):
            shown = [np.array2string(x, threshold=6, separator=", ") for x in (first, other)]
            raise InvalidArgumentError(
                f"Along axis {axis}, the rows of {columns[0].name} have lengths {shown[0]} and "
                f"those of {column.name} {shown[1]}, so one mask cannot serve both. Pad each in a "
                "call of its own, and leave out any that is no sequence."
            )
    return first


def _bucket(length: int, buckets: Iterable[int] | None) -> int:
    if buckets is None:
        return max(_SHORTEST, 1 << max(length - 1, 0).bit_length())
    if not isinstance(buckets, Iterable):
        raise InvalidArgumentError(f"buckets must be lengths, such as (64, 256), not {buckets!r}.")
    sizes = list(buckets)
    for size in sizes:
        check_count("Each of buckets", size)
    if not any(size >= length for size in sizes):
        raise InvalidArgumentError(
            f"batch has length {length}, and buckets has only {sizes}. Add a longer bucket, or "
            "truncate the batch."
        )
    return int(min(size for size in sizes if size >= length))


def _filling(value: ArrayLike, dtype: np.dtype, name: str) -> np.ndarray:
    """`value` as a `dtype`. It may be rounded to a float, and must fit an integer exactly."""
    try:
        with np.errstate(all="ignore"):
            cast = np.asarray(value).astype(dtype)
        if not cast.ndim and (dtype.kind not in "biu" or cast == value):
            return cast
    except (OverflowError, TypeError, ValueError):
        pass
    raise InvalidArgumentError(
        f"value={value!r} is no {dtype}, the dtype of {name}. Pass one number that it can hold."
    )
