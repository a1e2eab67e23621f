"""A program's scalar literals: which have been seen to change, and how they are passed."""

import cmath
import collections
from collections.abc import Container, Sequence
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from safetrain._jax.jaxprs import Atom, array_type, on_host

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
    """Where a program reads a number: it takes one vector of numbers for each dtype."""

    dtype: np.dtype
    weak_type: bool
    place: int


CALLBACK = Number(np.dtype(object), False, b"")
"""Stands for a callback, in the list of a jaxpr's numbers. It never changes."""

Pattern = tuple[Number | Slot, ...]
"""For each of a jaxpr's numbers, its value in a program or its slot."""


def is_number(atom: Atom) -> TypeGuard[Literal]:
    """Whether an operand is a literal that could be passed as an argument."""
    return type(atom) is Literal and not (aval := array_type(atom)).shape and aval.dtype in _DTYPES


def number_of(atom: Atom) -> Number | None:
    """The value of an operand, or None unless `is_number` holds."""
    if not is_number(atom):
        return None
    aval = array_type(atom)
    with np.errstate(all="ignore"):
        value = np.asarray(on_host(atom.val)).astype(aval.dtype)
    return Number(aval.dtype, aval.weak_type, value.tobytes())


class History:
    """How the numbers have changed between traces that differ in nothing else.

    Literals that have always been equal share a slot, so that XLA still merges what a function
    computes twice, such as a loss and its gradient's forward pass. Once they differ, so do slots.

    It keeps hashes, not values. A collision can cost a compile, and cannot give a wrong number.

    Args:
        other_shape: The history of the same function at another shape, to go on from. A whole
            number that differs from that shape's has not changed: it is most likely a size, such
            as the divisor of a mean.

    Attributes:
        num_shapes: How many shapes of the function have led to this history, counting its own.
    """

    def __init__(self, numbers: Sequence[Number], other_shape: "History | None" = None) -> None:
        self._hashes: np.ndarray = np.array(list(map(hash, numbers)), np.int64)
        self._places: np.ndarray = np.full(len(numbers), -1, np.int32)
        self.nbytes = 512 + self._hashes.nbytes + self._places.nbytes
        self.num_shapes: int = 1 if other_shape is None else other_shape.num_shapes + 1
        if other_shape is not None:
            self._places[:] = other_shape._places
            for i in np.flatnonzero(self._hashes != other_shape._hashes).tolist():
                if self._places[i] >= 0 or not _value(numbers[i]).real.is_integer():
                    self._hashes[i] = other_shape._hashes[i]

    def pattern_for(self, numbers: Sequence[Number]) -> Pattern:
        """Take note of `numbers`, and give a slot to each number that has ever changed."""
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


def slot_for_each_value(numbers: Sequence[Number]) -> Pattern:
    """A pattern that depends on no history. Equal numbers share a slot, as in `History`.

    The rule would refuse 0, 1, -1 and what is not finite, so leaving them out saves it a pass.
    """
    lengths: collections.Counter[np.dtype] = collections.Counter()
    slots: dict[Number, Slot] = {}
    for number in filter(_can_be_passed, dict.fromkeys(numbers)):
        if cmath.isfinite(value := _value(number)) and value not in (0, 1, -1):
            slots[number] = Slot(number.dtype, number.weak_type, lengths[number.dtype])
            lengths[number.dtype] += 1
    return tuple(slots.get(number, number) for number in numbers)


def _value(number: Number) -> complex:
    return complex(np.frombuffer(number.bits, number.dtype)[0])


def _can_be_passed(number: Number) -> bool:
    """Not a callback, nor a 64-bit number while x64 is on in only a part of the function."""
    return number != CALLBACK and jax.dtypes.canonicalize_dtype(number.dtype) == number.dtype


def without_slots(pattern: Pattern, numbers: Sequence[Number], slots: Container[object]) -> Pattern:
    """`pattern` with its `numbers` back in these `slots`, and the other slots closed up."""
    mixed = tuple(n if entry in slots else entry for entry, n in zip(pattern, numbers, strict=True))
    moved: dict[Number | Slot, Slot] = {
        slot: slot._replace(place=place)
        for vector in slots_by_dtype(mixed).values()
        for place, slot in enumerate(vector)
    }
    return tuple(moved.get(entry, entry) for entry in mixed)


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

    def __init__(
        self, pattern: Pattern, numbers: Sequence[Number], values: Sequence[object]
    ) -> None:
        places = {entry: i for i, entry in enumerate(pattern) if type(entry) is Slot}
        self.vectors = [
            np.frombuffer(b"".join(numbers[places[slot]].bits for slot in slots), dtype)
            for dtype, slots in slots_by_dtype(pattern).items()
        ]
        self.literals = {slot: _snapshot(values[i]) for slot, i in places.items()}


def _snapshot(value: object) -> object:
    """The user may change a NumPy array later."""
    return value.copy() if isinstance(value, np.ndarray) else value
