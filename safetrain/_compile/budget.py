"""Choose which compiled programs to free, when there are more than the budget allows."""

import weakref
from typing import Generic, Protocol, TypeVar

USED_ONCE, USED_AGAIN, USED_LATELY = range(3)
"""The ranks of a program. The lowest is freed first."""


class Counted(Protocol):
    """Whoever calls it a second time sets its `rank`, which is cheap enough for every call."""

    nbytes: int
    rank: int


T = TypeVar("T", bound=Counted)


class Budget(Generic[T]):
    """The programs that are compiled, whoever holds them. The caller provides the lock."""

    def __init__(self) -> None:
        self._counted: weakref.WeakKeyDictionary[T, None] = weakref.WeakKeyDictionary()
        self.clear = self._counted.clear

    def __len__(self) -> int:
        return len(self._counted)

    def __contains__(self, program: T) -> bool:
        return program in self._counted

    @property
    def nbytes(self) -> int:
        return sum(program.nbytes for program in self._counted)

    def add(self, program: T) -> None:
        self._counted[program] = None

    def trim(self, count: int, nbytes: int) -> list[T]:
        """Stop counting, and return, what does not fit. The newest always fits."""
        programs, total, freed = list(self._counted), self.nbytes, []
        while len(programs) > 1 and (len(programs) > count or total > nbytes):
            freed.append(_least_needed(programs))
            programs.remove(freed[-1])
            del self._counted[freed[-1]]
            total -= freed[-1].nbytes
        return freed


def _least_needed(programs: list[T]) -> T:
    """Of `programs`, which are in the order of their compiles."""
    candidates = programs[: -1 - len(programs) // 64]  # The newest have had no second chance yet.
    if all(program.rank == USED_LATELY for program in candidates):
        for program in candidates:
            program.rank = USED_AGAIN
    # A program that was freed and has come back is part of a rotation that exceeds the budget.
    # There the oldest is needed next, and freeing it would make every call compile.
    if programs[-1].rank != USED_ONCE:
        candidates.reverse()
    return min(candidates, key=lambda program: program.rank)
