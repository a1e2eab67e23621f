"""Choose which compiled programs to free, when there are more than the budget allows."""

from collections.abc import Iterable, Iterator

from safetrain._compile.programs import USED_AGAIN, USED_LATELY, USED_ONCE, Executable


def over_budget(
    oldest_first: Iterable[Executable], count: int, nbytes: int
) -> Iterator[Executable]:
    """What to free, so that the rest fit in `count` and `nbytes`. The newest always fits."""
    kept = list(oldest_first)
    total = sum(each.nbytes for each in kept)
    while len(kept) > 1 and (len(kept) > count or total > nbytes):
        kept.remove(freed := _least_needed(kept))
        total -= freed.nbytes
        yield freed


def _least_needed(oldest_first: list[Executable]) -> Executable:
    # The newest are left out, since they have had no chance of a second call yet.
    candidates = oldest_first[: -1 - len(oldest_first) // 64]
    if all(each.rank == USED_LATELY for each in candidates):
        for each in candidates:
            each.rank = USED_AGAIN
    # If the newest had been compiled before, it is part of a rotation that exceeds the budget.
    # There the oldest is needed next, and freeing that would make every call compile.
    if oldest_first[-1].rank != USED_ONCE:
        candidates.reverse()
    return min(candidates, key=lambda each: each.rank)
