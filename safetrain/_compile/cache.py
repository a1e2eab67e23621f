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
from typing import TYPE_CHECKING, NamedTuple, Protocol

from safetrain._compile import lines, recompiles
from safetrain._compile.budget import USED_LATELY, Budget
from safetrain._compile.numbers import History, Number
from safetrain._compile.programs import Executable, Program
from safetrain._compile.recent import Recent
from safetrain._jax.settings import clear_with_jax
from safetrain._support import check_count
from safetrain.errors import InvalidArgumentError

if TYPE_CHECKING:
    from safetrain._compile.matching import Match

_MIB = 1 << 20
# For programs that have been used once. The least is for a fit's: to start, train and validate.
_NEW_COUNT, _NEW_BYTES, _NEW_AT_LEAST = 8, 12 * _MIB, 3
_PART_COUNT, _PART_BYTES = 8, 32 * _MIB  # Never compiled, so they take less than their estimate.
_HISTORY_COUNT, _HISTORY_BYTES = 4096, 16 * _MIB


@dataclasses.dataclass
class _Options:
    max_programs: int = 512
    max_bytes: int = 4096 * _MIB
    share_numbers: bool = True


class Holder:
    """Keeps the latest programs of an owner that is no function, for as long as it lives."""

    _LIMIT = 32

    def __init__(self) -> None:
        self._programs: Recent[Program] = Recent()
        self.get = self._programs.get

    def hold(self, key: Hashable, program: Program) -> None:
        with lock:
            self._programs.put(key, program)
            self._programs.trim(self._LIMIT, math.inf)

    def clear(self) -> None:
        self._programs.clear()


class _User(Protocol):
    def clear(self) -> None: ...


# Reentrant, because a collection can run `evict` on a thread that holds the lock.
lock = threading.RLock()
options = _Options()
programs: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()
"""By what they compute."""
matches: "weakref.WeakValueDictionary[Hashable, Match]" = weakref.WeakValueDictionary()
"""By the trace that each program served last, which then needs no new decision."""

totals: collections.Counter[str] = collections.Counter()
"""The `hits` and `compiles` of `cache_info`."""

_compiled: Budget[Executable] = Budget()
_kept: set[Executable] = set()
_new: Recent[Program] = Recent()  # Those of `_kept` that have not come back.
_parts: Recent[Program] = Recent()
_histories: Recent[History] = Recent()
_met: collections.OrderedDict[int, None] = collections.OrderedDict()
_users: weakref.WeakSet[_User] = weakref.WeakSet()


def history(key: Hashable, numbers: Sequence[Number]) -> tuple[History, bool]:
    """The history under `key`, begun with `numbers` if need be, and whether there was one."""
    old = _histories.get(key)
    _histories.put(key, found := old or History(numbers))
    _histories.trim(_HISTORY_COUNT, _HISTORY_BYTES)
    return found, old is not None


def has_met(key: Hashable) -> bool:
    """Whether a program with this key has lately been asked for. From now on it has."""
    digest = hash(key)
    was_met = _met.pop(digest, False) is None
    _met[digest] = None
    if len(_met) > _HISTORY_COUNT:
        _met.popitem(last=False)
    return was_met


def count(executable: Executable, came_back: bool) -> None:
    """Note that `executable` is about to run, and free what it pushes out of the budget."""
    clear_with_jax(clear_cache)
    with lock:
        if came_back:
            executable.rank = USED_LATELY
        if executable not in _compiled:
            recompiles.count.programs += 1
            totals["compiles"] += 1
            _compiled.add(executable)
            _trim()


def keep(program: Program, came_back: bool) -> None:
    """Keep `program`, which has been counted, for functions that are yet to be built."""
    with lock:
        if program in _compiled:
            _kept.add(program)
            _new.pop(program) if came_back else _new.put(program, program)
            _kept.difference_update(_new.trim(_NEW_COUNT, _NEW_BYTES, _NEW_AT_LEAST))


def keep_part(program: Program) -> None:
    clear_with_jax(clear_cache)
    _parts.put(program, program)
    _parts.trim(_PART_COUNT, min(_PART_BYTES, options.max_bytes))


def _trim() -> None:
    for executable in _compiled.trim(options.max_programs, options.max_bytes):
        evict(executable)
        executable.free()
        lines.note_free()


def evict(executable: Executable | None) -> None:
    """Let `executable` go as soon as no living function uses it."""
    with lock:
        _kept.discard(executable)
        _new.pop(executable)
        _parts.pop(executable)


def register_user(user: _User) -> None:
    """Have `clear_cache` call `user.clear()`."""
    with lock:
        _users.add(user)


def clear_cache() -> None:
    """Free every program that safetrain shares. JAX's own caches are left alone.

    Functions and optimizers keep working, and compile again when they are next called. Which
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
    with lock:
        for table in (*_users, _kept, _new, _parts, _compiled):
            table.clear()
        for memory in (programs, matches, _histories, _met, totals):
            memory.clear()
        lines.note_free()


class _Counts(NamedTuple):
    size: int
    limit: int


class CacheInfo(_Counts):
    """The pair of how many programs are compiled and may be. `cache_info` tells the rest."""

    nbytes: int
    max_bytes: int
    hits: int
    compiles: int


def cache_info() -> CacheInfo:
    """What is compiled and may be: `size` and `limit` in programs, `nbytes` and `max_bytes`.

    Since the cache was last cleared, `compiles` programs have been compiled, and `hits` new traces
    have found theirs there. A repeated call needs no trace, and counts as neither.

    Examples:
        >>> import safetrain
        >>> safetrain.clear_cache()
        >>> results = [safetrain.jit(lambda x: x + 1)(n) for n in range(3)]
        >>> safetrain.cache_info()
        CacheInfo(size=1, limit=512)
        >>> safetrain.cache_info().compiles, safetrain.cache_info().hits
        (1, 2)
    """
    with lock:
        info = CacheInfo(len(_compiled), options.max_programs)
        info.nbytes, info.max_bytes = _compiled.nbytes, options.max_bytes
        info.hits, info.compiles = totals["hits"], totals["compiles"]
    return info


def configure_cache(
    *,
    max_programs: int | None = None,
    max_bytes: float | None = None,
    share_numbers: bool | None = None,
) -> dict[str, int | bool]:
    """Change the cache's options, for the whole process. Those that are not given stay as they are.

    Args:
        max_programs: How many programs may stay compiled, living functions' too; at first 512.
        max_bytes: How much memory they may take, as estimated from their length; at first 4 GiB.
            The program that was compiled last stays, whatever its size.
        share_numbers: Whether programs that differ only in scalar numbers share an executable, as
            they do at first. With False each compiles, and its last bits never depend on what ran
            before. Turning it off calls `clear_cache`.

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
    bounds = {"max_programs": max_programs, "max_bytes": max_bytes}
    given = {name: value for name, value in bounds.items() if value is not None}
    for name, value in given.items():
        check_count(name, value)
    if not isinstance(share_numbers, bool | None):
        raise InvalidArgumentError(f"share_numbers must be True or False, not {share_numbers!r}.")
    with lock:
        before = dataclasses.asdict(options)
        vars(options).update({name: int(value) for name, value in given.items()})
        if share_numbers is not None:
            options.share_numbers = share_numbers
        if before["share_numbers"] and not options.share_numbers:
            clear_cache()
        _trim()
    return before
