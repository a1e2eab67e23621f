"""`jax.jit` under `install`: `safetrain.jit`, less the ways in which that differs from JAX's."""

import contextlib
import functools
import types
import weakref
from collections.abc import Hashable
from typing import Any

import jax

from safetrain._compile import policies
from safetrain._compile.cache import CACHE
from safetrain._compile.dispatch import Dispatching
from safetrain._compile.function_state import FunctionState
from safetrain._compile.jit import Jitted, given_options
from safetrain._compile.report.recompiles import Recompiles
from safetrain._compile.specialization import Specialization
from safetrain._compile.table import Table
from safetrain._install.escapes import UsersEscapeGuard
from safetrain._jax import originals
from safetrain._tracebacks import hiding_our_frames
from safetrain._types import Args, Function, Kwargs

# JAX keeps a trace with the function, so `jax.jit(f)(x)` in a loop traces once.
_dispatchers = CACHE.also_clear(Table[Dispatching](2048))


class AsUpstream:
    """For a `Jitted` that a program gets without having asked for it."""

    __slots__ = ()

    def _function_state(self, options: Kwargs, name: str) -> FunctionState:
        guard, silent = UsersEscapeGuard(), Recompiles()  # Upstream gives no `RecompileWarning`.
        return FunctionState(policies.INSTALLED_JIT, options, guard=guard, recompiles=silent)


class _MethodDispatcher:
    """The dispatcher of a bound method, chosen when it is first used, as JAX chooses a trace.

    Each `model.apply` is a new object, equal to the others, and their entry goes with the first.
    In `self.step = jax.jit(self._step)`, the first dies when the attribute is replaced: after this
    dispatcher is built, and before it is called.
    """

    def __init__(
        self, method: types.MethodType, options: tuple[Hashable, ...], own: Dispatching
    ) -> None:
        self._method, self._own = method, own
        self._key = id(method.__self__), id(method.__func__), *options
        hash(self._key)  # Now, while `jit` can still leave it to JAX.

    @functools.cached_property
    def _chosen(self) -> Dispatching:
        return _dispatchers.get(self._key) or _dispatchers.put(self._key, self._own, [self._method])

    def bind(self, fn: Function) -> Function:
        return self._chosen.bind(fn)

    def trace(self, fn: Function, args: Args, kwargs: Kwargs) -> jax.stages.Traced:
        return self._chosen.trace(fn, args, kwargs)

    def specializations(self) -> list[Specialization]:
        return self._chosen.specializations()

    def clear(self) -> None:
        self._chosen.clear()


class SharedPjitFunction(AsUpstream, Jitted[..., Any]):
    """What `jax.jit` returns. Chex knows a jitted function by the name of its type."""

    __slots__ = ("_upstream",)

    def _set_up(self, fun: Function, options: Kwargs) -> tuple[Dispatching, Function]:
        dispatcher, self._upstream = super()._set_up(fun, options)
        leaves, tree = jax.tree.flatten(options)
        if isinstance(fun, types.MethodType):
            return _MethodDispatcher(fun, (tree, *leaves), dispatcher), self._upstream
        key = id(fun), tree, *leaves
        return _dispatchers.get(key) or _dispatchers.put(key, dispatcher, [fun]), self._upstream

    def _bound(self, fun: Function) -> Function:
        if not isinstance(fun, types.MethodType):
            return self._dispatcher.bind(fun)
        dispatcher, owner = self._dispatcher, weakref.ref(self)

        def first_call(*args: object, **kwargs: object) -> object:
            """Binding chooses a method's dispatcher. Later calls do not come through here."""
            bound = dispatcher.bind(fun)
            if (jitted := owner()) is not None:
                setattr(jitted, "__call__", bound)  # noqa: B010
            return bound(*args, **kwargs)

        return hiding_our_frames(first_call)

    def _clear_cache(self) -> None:
        self.clear_cache()

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_upstream"), name)

    def __repr__(self) -> str:
        return repr(self._upstream)


def jit(*args: Function, **options: Any) -> Function:
    """`jax.jit`. What we cannot take is JAX's to run, or to refuse."""
    if not args:
        originals.jit(**options)
        return functools.partial(jit, **options)
    # Such as a function that cannot be weakly referenced, or an option that cannot be hashed.
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        (fun,) = args
        options = given_options(options)
        return SharedPjitFunction(fun, options)
    return originals.jit(*args, **options)
