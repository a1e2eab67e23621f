"""Read an array's rows in an epoch's order, without letting a memory map fill the process."""

import mmap
from typing import Any

import numpy as np

_BLOCK_BYTES = 1 << 23


class Rows:
    """The rows of `array` in `order`, or in their own order for None. Read them front to back."""

    def __init__(self, array: np.ndarray, order: np.ndarray | None) -> None:
        self._array, self._order = array, order
        self._map = _releasable_map(array)
        per_block = _BLOCK_BYTES // max(array.nbytes // len(array), 1)
        self._per_block = max(1, min(per_block, len(array) // 4))
        self._start, self._block = 0, np.empty((0, *array.shape[1:]), array.dtype)

    def read(self, start: int, into: np.ndarray) -> None:
        """Fill `into` with the rows from `start` on."""
        array, end = self._array, start + len(into)
        if self._map is not None:
            if not self._start <= start < end <= self._start + len(self._block):
                self._block = self._block[:0].copy()  # So that two blocks never coexist.
                ahead = min(max(end, start + self._per_block), len(array))
                self._start, self._block = start, self._sweep(self._numbers(start, ahead))
            into[:] = self._block[start - self._start : end - self._start]
        elif self._order is None:
            into[:] = array[start:end]
        elif array.flags.c_contiguous:  # `take` would copy all of any other array.
            array.take(self._order[start:end], 0, into, "clip")
        else:
            into[:] = array[self._order[start:end]]

    def _numbers(self, start: int, end: int) -> np.ndarray:
        return np.arange(start, end) if self._order is None else self._order[start:end]

    def _sweep(self, numbers: np.ndarray) -> np.ndarray:
        """Gather rows in one pass over the file, handing its pages back piece by piece.

        Touching a row maps up to megabytes around it, which count as this process's memory.
        """
        block = np.empty((len(numbers), *self._array.shape[1:]), self._array.dtype)
        places = np.argsort(numbers)
        ordered = numbers[places]
        cuts = np.flatnonzero(np.diff(ordered // self._per_block)) + 1
        for where, rows in zip(np.split(places, cuts), np.split(ordered, cuts), strict=True):
            block[where] = self._array[rows]
            self._map.madvise(mmap.MADV_DONTNEED)
        return block


def _releasable_map(array: np.ndarray) -> Any:
    """The map behind `array`. Not a copy-on-write one, whose pages may hold unsaved changes."""
    base: Any = array
    mode = None
    while isinstance(base, np.ndarray):
        base, mode = base.base, getattr(base, "mode", None) or mode
    shared = isinstance(base, mmap.mmap) and mode in ("r", "r+", "w+")
    return base if shared and hasattr(mmap, "MADV_DONTNEED") else None
