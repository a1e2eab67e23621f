"""`jax.jit` under `install`: `safetrain.jit`, less the ways in which that differs from JAX's."""

import contextlib
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax

from safetrain._compile.dispatch import Dispatching
from safetrain._compile.jit import Jitted, given_options
from safetrain._compile.recompiles import Recompiles
from safetrain._compile.signature import Args, Kwargs
from safetrain._compile.specialization import Call, Policy, Specialization
from safetrain._compile.table import Table
from safetrain._guard.guard import EscapeGuard
from safetrain._install.escapes import UsersEscapeGuard
from safetrain._install.tracebacks import hiding_our_frames
from safetrain._jax import originals

# JAX keeps a trace with the function, so `jax.jit(f)(x)` in a loop traces once.
_dispatchers: Table[Dispatching] = Table(2048)


class AsUpstream:
    """For a `Jitted` that a program gets without having asked for it."""

    __slots__ = ()
    _dispatcher: Dispatching

    def _bound(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        return hiding_our_frames(self._dispatcher.bind(fun))

    def _policy_and_guard(self, options: dict[str, Any], name: str) -> tuple[Policy, EscapeGuard]:
        policy = Policy(
            options, like_jax=True, retraces_like_jax=True, recompiles=Recompiles(), saves="jit"
        )
        return policy, UsersEscapeGuard()


class _OfMethod:
    """The dispatcher of a bound method, chosen when it is first used, as JAX chooses a trace.

    Each `model.apply` is a new object, equal to the others, and their entry goes with the first.
    In `self.step = jax.jit(self._step)` that one dies after we are built, and before we are called.
    """

    def __init__(
        self, method: types.MethodType, options: tuple[Hashable, ...], own: Dispatching
    ) -> None:
        self._method, self._own = method, own
        self._key = id(method.__self__), id(method.__func__), *options
        hash(self._key)  # Now, while `jit` can still leave it to JAX.

    @functools.cached_property
    def _chosen(self) -> Dispatching:
        return _dispatchers.get(self._key) or _dispatchers.add(self._key, self._own, [self._method])

    def bind(self, fn: Call) -> Call:
        bound = functools.cache(lambda: self._chosen.bind(fn))
        return lambda *args, **kwargs: bound()(*args, **kwargs)

    def trace(self, fn: Call, args: Args, kwargs: Kwargs) -> Any:
        return self._chosen.trace(fn, args, kwargs)

    def specializations(self) -> list[Specialization]:
        return self._chosen.specializations()

    def clear(self) -> None:
        self._chosen.clear()


class SharedPjitFunction(AsUpstream, Jitted[..., Any]):
    """What `jax.jit` returns. Chex knows a jitted function by the name of its type."""

    __slots__ = ("_jaxs",)

    def _set_up(self, fun: Callable[..., Any], options: dict[str, Any]) -> tuple[Dispatching, Any]:
        dispatcher, self._jaxs = super()._set_up(fun, options)
        leaves, tree = jax.tree.flatten(options)
        if isinstance(fun, types.MethodType):
            return _OfMethod(fun, (tree, *leaves), dispatcher), self._jaxs
        key = id(fun), tree, *leaves
        return _dispatchers.get(key) or _dispatchers.add(key, dispatcher, [fun]), self._jaxs

    def _clear_cache(self) -> None:
        self.clear_cache()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_jaxs"), name)

    def __repr__(self) -> str:
        return repr(self._jaxs)


def jit(*args: Any, **options: Any) -> Any:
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
