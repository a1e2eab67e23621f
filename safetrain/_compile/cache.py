"""The cache of programs, keyed by what they compute, and how long it keeps each.

A function keeps its own programs. The cache keeps a few of the newest, in case their function is
built again, and those whose structure it has met before. Of the others it keeps a `History` alone.
"""

import dataclasses
import math
import threading
import weakref
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import jax
from jax.extend.core import Jaxpr

from safetrain._compile import recompiles
from safetrain._compile.convention import Convention
from safetrain._compile.fingerprint import Fingerprint, copy_for_cache
from safetrain._compile.keys import Key
from safetrain._compile.numbers import History, Pattern
from safetrain._compile.programs import Program
from safetrain._compile.recent import Recent
from safetrain._compile.signature import settings
from safetrain._jax.settings import compiler_settings
from safetrain._support import check_count
from safetrain.errors import InvalidArgumentError

_MIB = 1 << 20
# For programs that have been used once. The least is for a fit's: to start, train and validate.
_NEW_COUNT, _NEW_BYTES, _NEW_AT_LEAST = 8, 12 * _MIB, 3
_PART_COUNT, _PART_BYTES = 8, 32 * _MIB  # Never compiled, so they take less than their estimate.
_HISTORY_COUNT, _HISTORY_BYTES = 4096, 16 * _MIB


@dataclasses.dataclass
class _Options:
    max_programs: int = 256
    max_bytes: int = 1024 * _MIB
    share_numbers: bool = True


class Holder:
    """Keeps the latest programs of an owner that is no function, for as long as it lives."""

    _LIMIT = 32

    def __init__(self) -> None:
        self._programs: Recent[Program] = Recent()
        self.get = self._programs.get

    def hold(self, key: Hashable, program: Program) -> None:
        with _lock:
            self._programs.put(key, program)
            self._programs.trim(self._LIMIT, math.inf)

    def clear(self) -> None:
        self._programs.clear()


class _User(Protocol):
    def clear(self) -> None: ...


# Reentrant, because a collection can run `evict` on a thread that holds the lock.
_lock = threading.RLock()
_options = _Options()
_by_key: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()
_kept: Recent[Program] = Recent()
_new: Recent[Program] = Recent()  # Those of `_kept` that have not come back.
_parts: Recent[Program] = Recent()
_histories: Recent[History] = Recent()
_users: weakref.WeakSet[_User] = weakref.WeakSet()


def to_run(
    jaxpr: Jaxpr, found: Fingerprint, convention: Convention, name: str, holder: Holder | None
) -> Program:
    """The program that computes what `jaxpr` does, made if there is none.

    It has none of the user's Python: see `Fingerprint.has_user_code`.

    Args:
        holder: Keeps it in the cache's place, unless it serves other numbers too.
    """
    structure, literals = _structure(found, convention), tuple(found.numbers)
    with _lock:
        pattern: Pattern = literals
        came_back = True
        program = _by_key.get((structure, literals))
        if program is None:
            pattern, came_back = _recall(structure, found)
            program = _by_key.get((structure, pattern))
        if program is None:
            program = _by_key[structure, pattern] = _make(jaxpr, found, convention, name, pattern)
            recompiles.count_one()
        if holder is not None:
            holder.hold(program, program)
        if holder is None or pattern != literals:
            keep(program, came_back)
    return program


def to_stage(jaxpr: Jaxpr, found: Fingerprint, convention: Convention, name: str) -> Program:
    """As `to_run`, for a call inside another program. It is not compiled, and keeps its literals.

    Meeting the same object again, JAX reuses its own work on it, such as its derivative.
    """
    key = _structure(found, convention), tuple(found.numbers), "part"
    with _lock:
        program = _by_key.get(key)
        if program is None:
            program = _by_key[key] = _make(jaxpr, found, convention, name, ())
        _parts.put(program, program)
        _parts.trim(_PART_COUNT, min(_PART_BYTES, _options.max_bytes))
    return program


def _structure(found: Fingerprint, convention: Convention) -> Key:
    return Key(found.structure, convention.key(), settings(), compiler_settings())


def _recall(structure: Key, found: Fingerprint) -> tuple[Pattern, bool]:
    """The pattern to use for a trace, and whether a program like it has been made before."""
    numbers = tuple(found.numbers)
    # Processes that ran other things before must still compile the same program.
    shares = _options.share_numbers and not jax.distributed.is_initialized()
    key = hash(structure), len(numbers), shares or hash(numbers)
    history = _histories.get(key)
    _histories.put(key, history or History(numbers))
    _histories.trim(_HISTORY_COUNT, _HISTORY_BYTES)
    if history is None or not shares:
        return numbers, history is not None
    return history.pattern_for(numbers), True


def _make(
    jaxpr: Jaxpr, found: Fingerprint, convention: Convention, name: str, pattern: Pattern
) -> Program:
    program = Program(copy_for_cache(jaxpr), convention, name, pattern)
    # Once an inner jaxpr that the key names has died, nothing can ask for this program.
    ref = weakref.ref(program)
    program.watchers = [
        weakref.ref(inner.get(), lambda _: evict(ref())) for inner in found.inner_jaxprs_with_consts
    ]
    return program


def keep(program: Program, came_back: bool) -> None:
    """Mark `program` as the most recently used, and evict what no longer fits."""
    with _lock:
        _kept.put(program, program)
        _new.pop(program) if came_back else _new.put(program, program)
        _trim()


def _trim() -> None:
    for program in _new.trim(_NEW_COUNT, _NEW_BYTES, _NEW_AT_LEAST):
        _kept.pop(program)
    for program in _kept.trim(_options.max_programs, _options.max_bytes):
        _new.pop(program)


def evict(program: Program | None) -> None:
    """Let `program` go as soon as no living function uses it."""
    with _lock:
        for table in (_kept, _new, _parts):
            table.pop(program)


def register_user(user: _User) -> None:
    """Have `clear_cache` call `user.clear()`."""
    with _lock:
        _users.add(user)


def clear_cache() -> None:
    """Free every program that safetrain shares. JAX's own caches are left alone.

    Functions and optimizers keep working, and compile again when they are next called. Which
    numbers have been seen to change is forgotten too.

    Examples:
        >>> import safetrain
        >>> double = safetrain.jit(lambda x: 2 * x)
        >>> int(double(1))
        2
        >>> safetrain.clear_cache()
        >>> safetrain.cache_info().size
        0
    """
    with _lock:
        for table in (*_users, _kept, _new, _parts, _histories, _by_key):
            table.clear()


class _Counts(NamedTuple):
    size: int
    limit: int


class CacheInfo(_Counts):
    """The pair of how many programs the cache holds and may hold. It has the same in bytes."""

    nbytes: int
    max_bytes: int


def cache_info() -> CacheInfo:
    """What the cache holds and may hold: `size` and `limit` in programs, `nbytes` and `max_bytes`.

    Examples:
        >>> import safetrain
        >>> safetrain.clear_cache()
        >>> results = [safetrain.jit(lambda x: x + 1)(n) for n in range(3)]
        >>> safetrain.cache_info()
        CacheInfo(size=1, limit=256)
    """
    info = CacheInfo(len(_kept), _options.max_programs)
    info.nbytes, info.max_bytes = _kept.nbytes, _options.max_bytes
    return info


def configure_cache(
    *,
    max_programs: int | None = None,
    max_bytes: float | None = None,
    share_numbers: bool | None = None,
) -> dict[str, int | bool]:
    """Change the cache's options, for the whole process. Those that are not given stay as they are.

    Args:
        max_programs: How many programs it may keep; at first 256. Living functions keep theirs too.
        max_bytes: How much memory they may take, as estimated from their length; at first 1 GiB.
            The program that was used last stays, whatever its size.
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
    with _lock:
        before = dataclasses.asdict(_options)
        vars(_options).update({name: int(value) for name, value in given.items()})
        if share_numbers is not None:
            _options.share_numbers = share_numbers
        if before["share_numbers"] and not _options.share_numbers:
            clear_cache()
        _trim()
    return before
