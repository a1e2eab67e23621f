"""The escape guard, for code that did not ask for one."""

import contextlib
import contextvars
import functools
import inspect
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, TypeVar

import jax

from safetrain._guard import census, guard
from safetrain._guard.guard import EscapeGuard, Watch, find_escape
from safetrain._guard.holders import Locals, Reach, find_holder
from safetrain._install import state
from safetrain._jax.jaxprs import AnyJaxpr
from safetrain._jax.traces import source_of, sources_of
from safetrain._types import Function, PyTree
from safetrain._whose import is_users, warn_at_users_line
from safetrain.errors import TracerEscapeError, TracerEscapeWarning

T = TypeVar("T")

_is_watching = contextvars.ContextVar("is_watching", default=False)
# A program's own data can be millions of objects, and an escape is appended or assigned.
_STRICT_REACH = Reach(is_users, ends=1000)
_REACH = _STRICT_REACH._replace(most=100_000)


class _Checks:
    """What has been checked in this process, so that no search or warning is repeated.

    Attributes:
        warned: The functions whose escape has had its warning, as `_definition_of` names them.
        clean_bodies: The bodies of loops and branches from which no tracer has escaped.
    """

    def __init__(self) -> None:
        self.warned: set[Hashable] = set()
        self.clean_bodies: weakref.WeakSet[AnyJaxpr] = weakref.WeakSet()


_checks = _Checks()


class UsersEscapeGuard(EscapeGuard):
    """Warns of a tracer that the user's code has stored, or with `strict` rejects it."""

    def run(self, fn: Function, trace: Callable[[Function], T]) -> T:
        definition = _definition_of(fn)
        # An inner function's tracers count as the outer one's too.
        if _is_watching.get() or (definition in _checks.warned and not state.strict):
            return trace(fn)
        self.complain_again()
        watch, token = Watch(fn), _is_watching.set(True)
        try:
            with census.watching():
                result = trace(watch.function)
                has_tracers = watch.has_tracers()
        finally:
            _is_watching.reset(token)

        def is_wanted(chain: list[Any]) -> bool:
            return watch.made(chain[-1]) and _was_stored_by_user(chain)

        reach = _STRICT_REACH if state.strict else _REACH
        if has_tracers and (found := find_escape(fn, is_wanted, reach)):
            if state.strict:
                self.complain(*found, TracerEscapeError)
            _checks.warned.add(definition)
            warn_at_users_line(found[1], TracerEscapeWarning)
        return result

    def explain(self, fn: Function, error: Exception, captured: Sequence[object] = ()) -> NoReturn:
        raise error


def refuse_escapes_from(bodies: Sequence[AnyJaxpr]) -> None:
    """Raise if the user's code holds a tracer of one of these bodies of a loop or a branch.

    JAX has traced a body before we see it, so a tracer is recognised by the function that made it.
    """
    if all(body in _checks.clean_bodies for body in bodies):
        return
    if message := _escape_from(set(map(source_of, bodies))):
        raise TracerEscapeError(message)
    _checks.clean_bodies.update(bodies)


def _escape_from(sources: set[str]) -> str | None:
    """What to tell the user of a tracer that was made in one of these functions, if one is held."""

    def is_escape(chain: list[Any]) -> bool:
        return not sources.isdisjoint(sources_of(chain[-1])) and _was_stored_by_user(chain)

    census.watch_for_good()
    if all(sources.isdisjoint(sources_of(tracer)) for tracer in census.living_tracers()):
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


def _definition_of(fn: Function) -> Hashable:
    """A key that is equal for a function built again. A library's wrappers differ only in name."""
    with contextlib.suppress(ValueError):
        fn = inspect.unwrap(fn)
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__code__", type(fn).__qualname__), getattr(fn, "__qualname__", None)


def _was_stored_by_user(chain: list[Any]) -> bool:
    """Whether it was the user's code that stored the tracer at the end of `chain`.

    The last module, closure or object in the chain decides. Containers, and a library's pytrees
    such as an optimizer's state, belong to whatever holds them.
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


def _namespace_of(holder: object) -> dict[str, object] | None:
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


def _has_leaf(tree: PyTree, tracer: object) -> bool:
    with contextlib.suppress(Exception):  # A library's node may be in no state to be flattened.
        return type(tree) is not dict and any(leaf is tracer for leaf in jax.tree.leaves(tree))
    return False
