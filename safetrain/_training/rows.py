"""Read an array's rows in an epoch's order, without letting a memory map fill the process."""

import mmap

import numpy as np

_BLOCK_BYTES = 1 << 23


class RowReader:
    """The rows of `array` in `order`, or in their own order for None. Read them front to back."""

    def __init__(self, array: np.ndarray, order: np.ndarray | None) -> None:
        self._array, self._order = array, order
        self._map = _releasable_map(array)
        per_block = _BLOCK_BYTES // max(array.nbytes // len(array), 1)
        self._per_block = max(1, min(per_block, len(array) // 4))
        self._block = np.empty((0, *array.shape[1:]), array.dtype)
        self._start, self._places = 0, np.empty(0, int)

    def read(self, start: int, into: np.ndarray) -> None:
        """Fill `into` with the rows from `start` on."""
        end = start + len(into)
        if self._map is not None and self._order is not None:
            self._read_through_blocks(self._map, self._order, start, into)
        elif self._order is not None:
            _take(self._array, self._order[start:end], into)
        else:
            into[:] = self._array[start:end]
            if self._map is not None:
                self._map.madvise(mmap.MADV_DONTNEED)

    def _read_through_blocks(
        self, file: mmap.mmap, order: np.ndarray, start: int, into: np.ndarray
    ) -> None:
        while len(into):
            if not 0 <= start - self._start < len(self._places):
                self._start = start
                self._sweep(file, order[start : start + self._per_block])
            places = self._places[start - self._start :][: len(into)]
            _take(self._block, places, into[: len(places)])
            start, into = start + len(places), into[len(places) :]

    def _sweep(self, file: mmap.mmap, numbers: np.ndarray) -> None:
        """Gather rows in one pass over the file, handing its pages back piece by piece.

        Touching a row maps up to megabytes around it, which count as this process's memory.
        """
        if len(self._block) < len(numbers):
            self._block = np.empty((len(numbers), *self._array.shape[1:]), self._array.dtype)
        # NumPy sorts the narrowest integers in linear time.
        narrow = np.min_scalar_type(len(self._array) // self._per_block)
        pieces = (numbers // self._per_block).astype(narrow)
        by_piece = np.argsort(pieces, kind="stable")
        ordered, done = numbers[by_piece], 0
        for count in filter(None, np.bincount(pieces).tolist()):
            _take(self._array, ordered[done : done + count], self._block[done : done + count])
            file.madvise(mmap.MADV_DONTNEED)
            done += count
        self._places = np.empty_like(by_piece)
        self._places[by_piece] = np.arange(len(numbers))


def _take(array: np.ndarray, numbers: np.ndarray, into: np.ndarray) -> None:
    if array.flags.c_contiguous and array.flags.aligned:  # `take` would copy all of any other.
        array.take(numbers, 0, into, "clip")
    else:
        into[:] = array[numbers]


def _releasable_map(array: np.ndarray) -> mmap.mmap | None:
    """The map behind `array`. Not a copy-on-write one, whose pages may hold unsaved changes."""
    base: object = array
    mode = None
    while isinstance(base, np.ndarray):
        base, mode = base.base, getattr(base, "mode", None) or mode
    is_releasable = mode in ("r", "r+", "w+") and hasattr(mmap, "MADV_DONTNEED")
    return base if isinstance(base, mmap.mmap) and is_releasable else None
