"""The cache of compiled programs, keyed by what they compute."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend.core import Jaxpr

from safetrain._compile.convention import Convention
from safetrain._compile.fingerprint import Fingerprint, copy_for_cache
from safetrain._compile.keys import Key
from safetrain._compile.signature import Miss, Signature, settings, signature_of
from safetrain._jax.settings import compiler_settings

LIMIT = 256
"""How many programs the cache keeps for functions that no longer exist."""


class Program:
    """One jaxpr behind one `jax.jit`, which raises `Miss` for any signature but the jaxpr's.

    JAX's own dispatch does the checking: only a signature that is new to it reaches `run`. A
    repeated call therefore costs us nothing.
    """

    def __init__(self, jaxpr: Jaxpr, convention: Convention, name: str) -> None:
        first = convention.num_captured
        types = tuple(var.aval for var in jaxpr.invars[first:])
        expected = Signature(convention.in_tree, types, settings())

        def run(*args: Any, **kwargs: Any) -> Any:
            signature, leaves = signature_of(args[first:], kwargs)
            if signature != expected:
                raise Miss
            results = jax.core.eval_jaxpr(jaxpr, (), *args[:first], *leaves)
            return convention.out_tree.unflatten(results)

        run.__name__ = run.__qualname__ = name
        self.jitted = jax.jit(run, **convention.options)
        self.watchers: list[weakref.ref[Jaxpr]] = []


class CacheInfo(NamedTuple):
    """How many programs the cache holds, and how many it may."""

    size: int
    limit: int


class OwnCache:
    """One owner's latest programs, which nothing else shares, and which go with it."""

    _LIMIT = 16

    def __init__(self) -> None:
        self._recent: dict[Hashable, Program] = {}

    def shared(
        self, jaxpr: Jaxpr, fingerprint: Fingerprint, convention: Convention, name: str
    ) -> Program:
        """As the function `shared`. The owner's lock must be held."""
        key = _key(fingerprint, convention)
        program = self._recent.pop(key, None) or Program(copy_for_cache(jaxpr), convention, name)
        self._recent[key] = program
        if len(self._recent) > self._LIMIT:
            del self._recent[next(iter(self._recent))]
        return program


class _User(Protocol):
    def clear(self) -> None: ...


# Reentrant, because a collection can run `evict` on a thread that holds the lock.
_lock = threading.RLock()
_recent: OrderedDict[Program, None] = OrderedDict()
_by_key: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()
_users: weakref.WeakSet[_User] = weakref.WeakSet()


def shared(jaxpr: Jaxpr, fingerprint: Fingerprint, convention: Convention, name: str) -> Program:
    """The program that computes what `jaxpr` does, made if there is none.

    It has none of the user's derivative rules: see `Fingerprint.has_user_rules`.
    """
    key = _key(fingerprint, convention)
    with _lock:
        program = _by_key.get(key)
        if program is None:
            program = _by_key[key] = Program(copy_for_cache(jaxpr), convention, name)
            # Once an inner jaxpr that the key names has died, nothing can ask for this program.
            ref = weakref.ref(program)
            program.watchers = [
                weakref.ref(inner.get(), lambda _: evict(ref()))
                for inner in fingerprint.inner_jaxprs_with_consts
            ]
        keep(program)
    return program


def _key(fingerprint: Fingerprint, convention: Convention) -> Key:
    return Key(fingerprint.key, convention.key(), settings(), compiler_settings())


def keep(program: Program) -> None:
    """Mark `program` as the most recently used, and evict what no longer fits."""
    with _lock:
        _recent[program] = None
        _recent.move_to_end(program)
        while len(_recent) > LIMIT:
            _recent.popitem(last=False)


def evict(program: Program | None) -> None:
    """Let `program` go as soon as no living function uses it."""
    if program is not None:
        with _lock:
            _recent.pop(program, None)


def register_user(user: _User) -> None:
    """Have `clear_cache` call `user.clear()`."""
    with _lock:
        _users.add(user)


def clear_cache() -> None:
    """Free every program that safetrain shares. JAX's own caches are left alone.

    Functions and optimizers keep working, and compile again when they are next called.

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
        for user in list(_users):
            user.clear()
        _recent.clear()
        _by_key.clear()


def cache_info() -> CacheInfo:
    """The number of programs in the cache, and its limit.

    Examples:
        >>> import safetrain
        >>> safetrain.clear_cache()
        >>> results = [safetrain.jit(lambda x: x + 1)(n) for n in range(3)]
        >>> safetrain.cache_info()
        CacheInfo(size=1, limit=256)
    """
    return CacheInfo(len(_recent), LIMIT)
