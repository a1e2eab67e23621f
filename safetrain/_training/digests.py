"""Digests that are equal in every process, to tell the parts of one run from another's."""

import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from safetrain._training.model import ArrayName
from safetrain._training.placement import host_view
from safetrain._training.rows import RowReader
from safetrain._types import PyTree

_BLOCK_BYTES = 1 << 23


class Digest(NamedTuple):
    """Things with unequal values differ. Those with equal values are the same, unless in doubt.

    Attributes:
        doubt: If `value` stands for only a part of the thing, the reason, in words.
    """

    value: str | int
    doubt: str | None = None

    @classmethod
    def of(cls, parts: Iterable[object], doubt: str | None = None) -> "Digest":
        """An array among `parts` counts by its type and contents, and any other by its `repr`."""
        running = hashlib.sha256()
        for part in parts:
            if isinstance(part, jax.Array | np.ndarray):
                array = host_view(part)
                running.update(f"{array.dtype}{array.shape}".encode())
                running.update(_bytes(array))
            else:
                running.update(f"{part!r};".encode())
        return cls(running.hexdigest(), doubt)

    @classmethod
    def of_data(cls, arrays: Iterable[ArrayLike]) -> "Digest":
        running = hashlib.sha256()
        for block in _blocks(arrays):
            running.update(block)
        return cls(running.hexdigest())


class ArrayInfo(NamedTuple):
    """What a checkpoint records of an array. `checksum` is the CRC-32 of its row-major bytes."""

    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    checksum: int

    @classmethod
    def of(cls, array: ArrayLike) -> "ArrayInfo":
        host = host_view(array)
        return cls(host.dtype, host.shape, zlib.crc32(_bytes(host)))

    def __repr__(self) -> str:
        """Checkpoints hold a digest of this text, so it must not change."""
        return f"Entry(dtype={self.dtype!r}, shape={self.shape}, checksum={self.checksum})"


ArrayInfos = dict[ArrayName, ArrayInfo]


def of_sample(batches: PyTree) -> int:
    """The CRC-32 of a tree of data. That is enough to show that two samples differ."""
    blocks = _blocks(jax.tree.leaves(batches))
    return functools.reduce(lambda running, block: zlib.crc32(block, running), blocks, 0)


def _blocks(arrays: Iterable[ArrayLike]) -> Iterator[bytes | memoryview]:
    """The types and values of `arrays` as JAX would see them, a few megabytes at a time."""
    for array in arrays:
        array = array if isinstance(array, np.ndarray) else host_view(array)
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        yield f"{dtype}{array.shape}".encode()
        length, rows = len(array), RowReader(array, None)
        step = max(1, _BLOCK_BYTES // max(array.nbytes // length, 1))
        for start in range(0, length, step):
            block = np.empty((min(step, length - start), *array.shape[1:]), dtype)
            rows.read(start, block)
            yield _bytes(block)


def _bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
