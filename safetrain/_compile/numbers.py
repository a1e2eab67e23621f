"""Which of a program's scalar literals stay in it, and which become arguments."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

# Booleans are left out. They choose between computations, of which XLA then drops one.
_DTYPES = frozenset(
    map(np.dtype, [*"bhilqBHILQefdFD", jnp.bfloat16])  # Integers, floats and complex numbers.
)


class Number(NamedTuple):
    """A literal, to the bit."""

    dtype: np.dtype
    weak_type: bool
    bits: bytes


class Slot(NamedTuple):
    """In a literal's place: an element of the program's vector of that dtype."""

    dtype: np.dtype
    weak_type: bool
    place: int


CALLBACK = Number(np.dtype(object), False, b"")
"""Stands for a callback, in the list of a jaxpr's numbers. It never changes."""

Pattern = tuple[Number | Slot, ...]
"""For each of a jaxpr's numbers, its value in a program or its slot."""


def number_of(atom: Any) -> Number | None:
    """The value of an operand, if it is a literal that could be passed as an argument."""
    if type(atom) is not Literal:
        return None
    aval: Any = atom.aval
    if aval.shape or aval.dtype not in _DTYPES:
        return None
    value = jax.device_get(atom.val) if isinstance(atom.val, jax.Array) else atom.val
    with np.errstate(all="ignore"):
        return Number(aval.dtype, aval.weak_type, np.asarray(value).astype(aval.dtype).tobytes())


class History:
    """How the numbers of one structure have changed from trace to trace.

    Literals that have always been equal share a slot, so that XLA still merges what a function
    computes twice, such as a loss and its gradient's forward pass. When they part, so do the slots.

    It keeps hashes, not values. A collision can cost a compile, and cannot give a wrong number.
    """

    def __init__(self, numbers: Sequence[Number]) -> None:
        self._hashes = np.array(list(map(hash, numbers)), np.int64)
        self._places = np.full(len(numbers), -1, np.int32)
        self.nbytes = 512 + self._hashes.nbytes + self._places.nbytes

    def pattern_for(self, numbers: Sequence[Number]) -> Pattern:
        """Take note of `numbers`, and give a slot to each that has ever changed."""
        hashes = list(map(hash, numbers))
        slots: dict[tuple[int, int, Number], Slot] = {}
        lengths: collections.Counter[np.dtype] = collections.Counter()
        pattern: list[Number | Slot] = []
        before = zip(self._hashes.tolist(), self._places.tolist(), strict=True)
        for number, now, (then, place) in zip(numbers, hashes, before, strict=True):
            if (place < 0 and now == then) or not _can_be_passed(number):
                pattern.append(number)
                continue
            if (group := (place, then, number)) not in slots:
                slots[group] = Slot(number.dtype, number.weak_type, lengths[number.dtype])
                lengths[number.dtype] += 1
            pattern.append(slots[group])
        self._hashes[:] = hashes
        self._places[:] = [entry.place if type(entry) is Slot else -1 for entry in pattern]
        return tuple(pattern)


def _can_be_passed(number: Number) -> bool:
    """A part of a function may use 64 bits where its arguments cannot."""
    return number != CALLBACK and jax.dtypes.canonicalize_dtype(number.dtype) == number.dtype


def slots_by_dtype(pattern: Pattern) -> dict[np.dtype, list[Slot]]:
    """The elements of each vector that a program takes, in order."""
    vectors: dict[np.dtype, list[Slot]] = {}
    for slot in dict.fromkeys(entry for entry in pattern if type(entry) is Slot):
        vectors.setdefault(slot.dtype, []).append(slot)
    return vectors


class Values:
    """What one trace has in the slots of a pattern.

    Attributes:
        vectors: The arguments for the pattern's program.
        literals: For each slot, the value as the trace had it.
    """

    def __init__(self, pattern: Pattern, numbers: Sequence[Number], values: Sequence[Any]) -> None:
        places = {entry: i for i, entry in enumerate(pattern) if type(entry) is Slot}
        self.vectors = [
            np.frombuffer(b"".join(numbers[places[slot]].bits for slot in slots), dtype)
            for dtype, slots in slots_by_dtype(pattern).items()
        ]
        self.literals = {slot: _own(values[i]) for slot, i in places.items()}


def _own(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
