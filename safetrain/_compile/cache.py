"""The programs of the process, and how long each is kept.

Every compiled program counts towards one budget, whoever holds it. Within that budget a function
keeps its own programs, and the cache keeps those that may serve a function that is built again: a
few of the newest, and those that have been wanted before. Of the others it remembers hashes alone.
"""

import collections
import dataclasses
import math
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Literal, Protocol, Self, TypedDict, TypeVar

from safetrain._compile.budget import over_budget
from safetrain._compile.numbers.literals import History, Number
from safetrain._compile.programs import USED_LATELY, Executable, Match, Program
from safetrain._compile.table import Table
from safetrain._jax.settings import clear_with_jax
from safetrain._support import check_count
from safetrain.errors import InvalidArgumentError

_MIB = 1 << 20

# For programs that have been used once. At least 3 stay, because one `fit` runs three.
_NEW_COUNT, _NEW_BYTES, _NEW_AT_LEAST = 8, 12 * _MIB, 3
_INNER_COUNT, _INNER_BYTES = 8, 32 * _MIB  # Never compiled, so they take less than their estimate.
_HISTORY_COUNT, _HISTORY_BYTES = 4096, 16 * _MIB


class CacheOptions(TypedDict):
    """The arguments of `configure_cache`."""

    max_programs: int
    max_bytes: int
    share_numbers: bool | Literal["always"]


class _Clearable(Protocol):
    def clear(self) -> None: ...


Clearable = TypeVar("Clearable", bound=_Clearable)


class ProgramHolder(Table[Program]):
    """Keeps the latest programs of an owner that is no function, such as an optimizer."""

    def __init__(self) -> None:
        super().__init__(32)


class ProgramCache:
    """All the state of the cache. The process has one, `CACHE`.

    Attributes:
        programs: Every living program, by what it computes.
        matches: From a structure, its numbers and its small captured values to their program. Each
            program has one entry, for the trace that it served last.
        hits, compiles: Those of `cache_info`.
        saved: How many compiles upstream would have made and we did not, by their kind.
        generation: Rises at each clear and each time the budget frees a program. It is never
            reset, and the report compares two readings.
    """

    def __init__(self) -> None:
        # Reentrant, because a garbage collection can call `stop_keeping` while the lock is held.
        self.lock = threading.RLock()
        self.options = CacheOptions(max_programs=512, max_bytes=4096 * _MIB, share_numbers=True)
        self.programs = weakref.WeakValueDictionary[Hashable, Program]()
        self.matches = weakref.WeakValueDictionary[Hashable, Match]()
        self.hits = self.compiles = self.generation = 0
        self.saved = collections.Counter[str]()
        self._compiled = weakref.WeakKeyDictionary[Executable, None]()  # The oldest is first.
        self._dependents = weakref.WeakSet[_Clearable]()
        # The cache keeps programs alive through these three alone.
        self._kept_new = Table[Program](_NEW_COUNT)
        self._kept_reused = set[Executable]()
        self._inner_programs = Table[Program](_INNER_COUNT)
        # These two hold hashes, and outlive the programs.
        self._histories = Table[History](2 * _HISTORY_COUNT)  # Each has two keys.
        self._requested = Table[bool](_HISTORY_COUNT)

    def history(self, shape: int, function: int, numbers: Sequence[Number]) -> tuple[History, bool]:
        """The history of a structure, begun with `numbers` if need be, and whether there was one.

        Args:
            shape: The hash of the structure.
            function: A hash that its other shapes have too. A new history goes on from the latest.
        """
        key, latest_key = (shape, len(numbers)), (function, len(numbers), "latest")
        old = self._histories.get(key)
        history = old or History(numbers, self._histories.get(latest_key))
        self._histories.put(key, history)
        self._histories.put(latest_key, history)
        if old is None:
            self._histories.trim(_HISTORY_BYTES)
        return history, old is not None

    def note_request(self, key: Hashable) -> bool:
        """Remember that a program with `key` was wanted, and return whether it had been before."""
        was_requested = self._requested.get(hash(key), False)
        self._requested.put(hash(key), True)
        return was_requested

    def admit(self, executable: Executable, is_reused: bool) -> bool:
        """Count `executable`, which is about to run, and free what it pushes out of the budget.

        Returns:
            Whether that run will compile it.
        """
        clear_with_jax(clear_cache)
        with self.lock:
            if is_reused:
                executable.rank = USED_LATELY
            if executable in self._compiled:
                return False
            self.compiles += 1
            self._compiled[executable] = None
            self.enforce_budget()
            return True

    def keep(self, program: Program, is_reused: bool) -> None:
        """Keep an admitted program for functions that are yet to be built; if reused, for long."""
        with self.lock:
            if program not in self._compiled:
                return
            if is_reused:
                self._kept_new.discard(program)
                self._kept_reused.add(program)
            else:
                self._kept_reused.discard(program)
                self._kept_new.put(program, program)
                self._kept_new.trim(_NEW_BYTES, _NEW_AT_LEAST)

    def keep_inner(self, program: Program) -> None:
        """Keep a program that is called inside other programs, and never compiled by itself."""
        clear_with_jax(clear_cache)
        self._inner_programs.put(program, program)
        self._inner_programs.trim(min(_INNER_BYTES, self.options["max_bytes"]))

    def stop_keeping(self, executable: Executable) -> None:
        """Let `executable` go as soon as no living function uses it."""
        with self.lock:
            self._kept_reused.discard(executable)
            self._kept_new.discard(executable)
            self._inner_programs.discard(executable)

    def enforce_budget(self) -> None:
        limits = self.options["max_programs"], self.options["max_bytes"]
        for executable in over_budget(self._compiled, *limits):
            del self._compiled[executable]
            self.stop_keeping(executable)
            executable.free()
            self.generation += 1

    def also_clear(self, dependent: Clearable) -> Clearable:
        """Have `clear` call `dependent.clear()`, for as long as `dependent` lives."""
        with self.lock:
            self._dependents.add(dependent)
        return dependent

    def clear(self) -> None:
        with self.lock:
            kept = self._kept_new, self._kept_reused, self._inner_programs, self._compiled
            indexes = self.programs, self.matches, self._histories, self._requested
            for table in (*self._dependents, *kept, *indexes):
                table.clear()
            self.hits = self.compiles = 0
            self.generation += 1

    def info(self) -> "CacheInfo":
        with self.lock:
            return CacheInfo(
                size=len(self._compiled),
                limit=self.options["max_programs"],
                nbytes=sum(each.nbytes for each in self._compiled),
                max_bytes=self.options["max_bytes"],
                hits=self.hits,
                compiles=self.compiles,
            )


CACHE = ProgramCache()


def clear_cache() -> None:
    """Free every program that safetrain shares. JAX's own caches are left alone.

    Functions and optimizers keep working: their next call is traced and compiled again. Which
    numbers have been seen to change is forgotten too. Clearing JAX's caches does all this.

    Examples:
        >>> import safetrain
        >>> double = safetrain.jit(lambda x: 2 * x)
        >>> int(double(1))
        2
        >>> safetrain.clear_cache()
        >>> safetrain.cache_info().size
        0
    """
    CACHE.clear()


@dataclasses.dataclass(frozen=True)
class CacheInfo:
    """What `cache_info` returns."""

    size: int
    limit: int
    nbytes: int
    max_bytes: int
    hits: int
    compiles: int

    def __new__(cls, *fields: int, **named_fields: int) -> Self:
        """Released pickles pass `size` and `limit` here alone. They hold no counts: those are 0."""
        info = super().__new__(cls)
        vars(info).update(zip(("size", "limit"), fields, strict=False), hits=0, compiles=0)
        return info


def cache_info() -> CacheInfo:
    """What is compiled and may be: `size` and `limit` in programs, `nbytes` and `max_bytes`.

    Since the cache was last cleared, `compiles` programs have been compiled, and `hits` new traces
    have found theirs there. A repeated call needs no trace, and counts as neither.

    Examples:
        >>> import safetrain
        >>> safetrain.clear_cache()
        >>> results = [safetrain.jit(lambda x: x + 1)(n) for n in range(3)]
        >>> info = safetrain.cache_info()
        >>> info.size, info.limit, info.compiles, info.hits
        (1, 512, 1, 2)
    """
    return CACHE.info()


def configure_cache(
    *,
    max_programs: int | None = None,
    max_bytes: float | None = None,
    share_numbers: bool | Literal["always"] | None = None,
) -> CacheOptions:
    """Change the cache's options, for the whole process. Those that are not given stay as they are.

    Args:
        max_programs: How many programs may stay compiled, living functions' too; at first 512.
        max_bytes: How much memory they may take, as estimated from their length; at first 4 GiB.
            The program that was compiled last stays, whatever its size.
        share_numbers: Whether programs that differ only in scalar numbers share an executable. With
            True, as at first, a number becomes an argument once it is seen to change. With "always"
            it is one from the first program, and with False never. Under those two, the last bits
            of a result do not depend on what ran before. A change calls `clear_cache`, unless it
            is from False to True.

    Returns:
        The options as they were, to pass back with `**`.

    Examples:
        >>> import safetrain
        >>> before = safetrain.configure_cache(max_programs=32, max_bytes=256 * 2**20)
        >>> safetrain.cache_info().limit
        32
        >>> safetrain.configure_cache(**before)
        {'max_programs': 32, 'max_bytes': 268435456, 'share_numbers': True}
    """
    if isinstance(max_bytes, float) and math.isfinite(max_bytes):  # Such as 2e9 or 0.5 * 2**30.
        max_bytes = int(max_bytes)
    for name, value in {"max_programs": max_programs, "max_bytes": max_bytes}.items():
        if value is not None:
            check_count(name, value)
    is_always = isinstance(share_numbers, str) and share_numbers == "always"
    if not (is_always or isinstance(share_numbers, bool | None)):
        message = f'share_numbers must be True, False or "always", not {share_numbers!r}.'
        raise InvalidArgumentError(message)
    with CACHE.lock:
        before = CACHE.options
        CACHE.options = CacheOptions(
            max_programs=int(max_programs or before["max_programs"]),
            max_bytes=int(max_bytes or before["max_bytes"]),
            share_numbers=before["share_numbers"] if share_numbers is None else share_numbers,
        )
        modes = before["share_numbers"], CACHE.options["share_numbers"]
        if modes[0] != modes[1] and modes != (False, True):  # True may keep programs with literals.
            CACHE.clear()
        CACHE.enforce_budget()
    return before
