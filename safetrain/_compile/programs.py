"""The cache of compiled programs, keyed by what they compute."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax

LIMIT = 256
"""How many programs the cache keeps for functions that no longer exist."""


class Miss(Exception):
    """A program was called with arguments, or under settings, that it was not traced for."""


class _Thread(threading.local):
    vouched: object = None


_thread = _Thread()


def vouching(token: object, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call known to match the program with this `token`, so that JAX may compile it."""
    outer, _thread.vouched = _thread.vouched, token
    try:
        return call(*args, **kwargs)
    finally:
        _thread.vouched = outer


class Program:
    """One jaxpr behind one `jax.jit`, as `call(captured_arrays, *args, **kwargs)`.

    JAX's own dispatch checks the arguments: on any that are new to it, it traces `run`, which
    raises `Miss` unless the caller vouched for them. A hit therefore costs us nothing.
    """

    def __init__(self, jaxpr: Any, out_tree: Any, options: dict[str, Any], name: str) -> None:
        token = self.token = object()

        def run(captured: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _thread.vouched is not token:
                raise Miss
            leaves = jax.tree.leaves((captured, args, kwargs))
            # A derivative rule may call this very function while the voucher still stands.
            if _types(map(jax.typeof, leaves)) != _types(var.aval for var in jaxpr.invars):
                raise Miss
            results = jax.core.eval_jaxpr(jaxpr, (), *leaves)
            return list(results) if out_tree is None else out_tree.unflatten(results)

        run.__name__ = run.__qualname__ = name
        self.call = jax.jit(run, **options)
        self.watchers: list[Any] = []


def _types(avals: Iterable[Any]) -> list[Any]:
    return [(getattr(aval, "shape", None), getattr(aval, "dtype", None)) for aval in avals]


class CacheInfo(NamedTuple):
    """How many programs the cache holds, and how many it may."""

    size: int
    limit: int


# Reentrant, because a collection can run `_forget` on a thread that holds the lock.
_lock = threading.RLock()
_recent: OrderedDict[Program, None] = OrderedDict()
_by_key: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()
_users: weakref.WeakSet[Any] = weakref.WeakSet()


def share(key: Hashable, make: Callable[[], Program], owners: Iterable[Any] = ()) -> Program:
    """The program for `key`, made if there is none. It leaves the cache when an owner dies."""
    with _lock:
        program = _by_key.get(key)
        if program is None:
            program = _by_key[key] = make()
            ref = weakref.ref(program)
            program.watchers = [weakref.ref(owner, lambda _: _forget(ref)) for owner in owners]
        keep(program)
    return program


def keep(program: Program) -> None:
    """Mark `program` as the most recently used, and evict what no longer fits."""
    with _lock:
        _recent[program] = None
        _recent.move_to_end(program)
        while len(_recent) > LIMIT:
            _recent.popitem(last=False)


def _forget(ref: Callable[[], Any]) -> None:
    with _lock:
        _recent.pop(ref(), None)


def register_user(user: Any) -> None:
    """Have `clear_cache` call `user.clear()`."""
    with _lock:
        _users.add(user)


def clear_cache() -> None:
    """Free every program that safetrain shares. JAX's own caches are left alone.

    Functions and optimizers keep working, and compile again when they are next called.
    """
    with _lock:
        for user in list(_users):
            user.clear()
        _recent.clear()
        _by_key.clear()


def cache_info() -> CacheInfo:
    """The number of programs in the cache, and its limit."""
    return CacheInfo(len(_recent), LIMIT)
