"""The escape guard, for code that did not ask for one."""

import contextlib
import contextvars
import functools
import inspect
import sys
import traceback
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, TypeVar

import jax

from safetrain._guard import guard
from safetrain._guard.guard import EscapeGuard, Watch, find_escape
from safetrain._guard.holders import Locals, Reach, find_holder
from safetrain._install import state
from safetrain._jax.jaxprs import AnyJaxpr
from safetrain._jax.traces import source_of, sources_of
from safetrain._whose import is_users, users_call
from safetrain.errors import TracerEscapeError, TracerEscapeWarning

T = TypeVar("T")

_is_watching = contextvars.ContextVar("is_watching", default=False)
_warned: set[Hashable] = set()
# A program's own data can be millions of objects, and an escape is appended or assigned.
_STRICT_REACH = Reach(is_users, ends=1000)
_REACH = _STRICT_REACH._replace(most=100_000)
_checked_bodies: weakref.WeakSet[AnyJaxpr] = weakref.WeakSet()
_promotions_at_last_check = -1


class UsersEscapeGuard(EscapeGuard):
    """Warns of a tracer that the user's code has stored, or with `strict` rejects it."""

    def run(self, fn: Callable[..., Any], trace: Callable[[Callable[..., Any]], T]) -> T:
        where = _where(fn)
        # An inner function's tracers count as the outer one's too.
        if _is_watching.get() or (where in _warned and not state.strict):
            return trace(fn)
        self.complain_again()
        watch, token = Watch(fn), _is_watching.set(True)
        try:
            result = trace(watch.function)
        finally:
            _is_watching.reset(token)

        def is_wanted(chain: list[Any]) -> bool:
            return watch.made(chain[-1]) and _is_users(chain)

        reach = _STRICT_REACH if state.strict else _REACH
        if watch.may_have_survivors() and (found := find_escape(fn, is_wanted, reach)):
            if state.strict:
                self.complain(*found, TracerEscapeError)
            _warned.add(where)
            _warn(found[1])
        return result

    def explain(
        self, fn: Callable[..., Any], error: Exception, captured: Sequence[Any] = ()
    ) -> NoReturn:
        raise error


def refuse_escapes_from(bodies: Sequence[AnyJaxpr]) -> None:
    """Raise if the user's code holds a tracer of one of these bodies of a loop or a branch.

    They have been traced by the time that we see them, so a tracer is told by its function.
    """
    global _promotions_at_last_check
    if all(body in _checked_bodies for body in bodies):
        return
    promotions = guard.promotions()
    if message := _escape_from(set(map(source_of, bodies))):
        raise TracerEscapeError(message)
    _checked_bodies.update(bodies)
    _promotions_at_last_check = promotions


def _escape_from(sources: set[str]) -> str | None:
    """What to tell the user of a tracer that was made in one of these functions, if one is held."""

    def is_escape(chain: list[Any]) -> bool:
        return not sources.isdisjoint(sources_of(chain[-1])) and _is_users(chain)

    recent = guard.tracers_since(_promotions_at_last_check)
    if all(sources.isdisjoint(sources_of(tracer)) for tracer in recent):
        return None
    roots = [
        Locals(dict(frame.f_locals))
        for frame, _ in traceback.walk_stack(sys._getframe().f_back)
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_users(frame.f_globals)
    ]
    if (found := find_holder(is_escape, _STRICT_REACH, *roots)) is None:
        return None
    tracer, holder = found
    name, _, defined = min(sources.intersection(sources_of(tracer))).partition(" at ")
    line = guard.origin(tracer) or f"{defined} (as an argument of {name})"
    return guard.escape_message(name, holder, line)


def _where(fn: Any) -> Hashable:
    """The same for a function that is built again. A library's wrappers differ only in name."""
    with contextlib.suppress(ValueError):
        fn = inspect.unwrap(fn)
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__code__", type(fn).__qualname__), getattr(fn, "__qualname__", None)


def _is_users(chain: list[Any]) -> bool:
    """Whether it was the user's code that stored the tracer at the end of `chain`.

    The last module, closure or object on it decides. Containers, and a library's pytrees such as an
    optimizer's state, belong to whatever holds them.
    """
    for holder in reversed(chain[:-1]):
        if type(holder) is Locals:
            return True
        namespace = _namespace_of(holder)
        if namespace is None:
            continue
        if is_users(namespace):
            return True
        if not _has_leaf(holder, chain[-1]):
            return False
    return False


def _namespace_of(holder: Any) -> dict[str, Any] | None:
    """The globals of the code that `holder` belongs to. None for Python's own containers."""
    if type(holder) is dict:
        return holder if "__name__" in holder and "__builtins__" in holder else None
    if isinstance(holder, types.FunctionType):
        return holder.__globals__
    has_own_home = isinstance(holder, type) or type(holder).__name__ == "_lru_cache_wrapper"
    module = str((holder if has_own_home else type(holder)).__module__)
    if module.partition(".")[0] in sys.stdlib_module_names or module.startswith("safetrain."):
        return None
    return getattr(sys.modules.get(module), "__dict__", {"__name__": module})


def _has_leaf(tree: Any, tracer: Any) -> bool:
    with contextlib.suppress(Exception):  # A library's node may be in no state to be flattened.
        return type(tree) is not dict and any(leaf is tracer for leaf in jax.tree.leaves(tree))
    return False


def _warn(message: str) -> None:
    frame = users_call()[0]
    file, module = frame.f_code.co_filename, frame.f_globals.get("__name__")
    warnings.warn_explicit(message, TracerEscapeWarning, file, frame.f_lineno, str(module))
