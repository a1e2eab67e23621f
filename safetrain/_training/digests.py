"""Digests that are equal in every process, to tell the parts of one run from another's."""

import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from safetrain._training.placement import host_view
from safetrain._training.rows import Rows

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
        """Of arrays by their types and contents, and of any other part by its `repr`."""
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
    def of_data(cls, arrays: Iterable[Any]) -> "Digest":
        running = hashlib.sha256()
        for block in _blocks(arrays):
            running.update(block)
        return cls(running.hexdigest())


def of_array(array: Any) -> int:
    """The CRC-32 of the bytes of `array`, in row-major order."""
    return zlib.crc32(_bytes(host_view(array)))


def of_sample(batches: Any) -> int:
    """The CRC-32 of a tree of data. That is enough to show that two samples differ."""
    blocks = _blocks(jax.tree.leaves(batches))
    return functools.reduce(lambda running, block: zlib.crc32(block, running), blocks, 0)


def _blocks(arrays: Iterable[Any]) -> Iterator[bytes | memoryview]:
    """The types and values of `arrays` as JAX would see them, a few megabytes at a time."""
    for array in arrays:
        array = array if isinstance(array, np.ndarray) else host_view(array)
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        yield f"{dtype}{array.shape}".encode()
        length, rows = len(array), Rows(array, None)
        step = max(1, _BLOCK_BYTES // max(array.nbytes // length, 1))
        for start in range(0, length, step):
            block = np.empty((min(step, length - start), *array.shape[1:]), dtype)
            rows.read(start, block)
            yield _bytes(block)


def _bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
