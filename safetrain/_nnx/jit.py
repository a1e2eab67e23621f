"""`safetrain.nnx.jit`."""

import contextlib
import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

from flax import nnx

from safetrain._compile.dispatch import Dispatching
from safetrain._compile.jit import Jitted, given_options, has_statics, jaxs_own
from safetrain._compile.signature import Args, Kwargs
from safetrain._compile.specialization import Policy
from safetrain._compile.statics import StaticDispatcher
from safetrain._guard.guard import EscapeGuard
from safetrain._jax.settings import jit_is_disabled
from safetrain._nnx.bridge import Bridge
from safetrain._nnx.dispatch import GraphDispatcher, StaticModule
from safetrain._nnx.internals import FLAX_CHANGED, flax_is_as_assumed, flax_jit

_SIGNATURE = inspect.signature(flax_jit)
_NOT_GIVEN = _SIGNATURE.parameters["fun"].default


class _StaticDispatcher(StaticDispatcher):
    """Flax looks into static arguments too, and we hide them. Where that matters, it takes over."""

    def __init__(self, bridge: Bridge, policy: Policy, guard: EscapeGuard) -> None:
        super().__init__(policy, guard, functools.partial(GraphDispatcher, bridge))
        self._as_upstream = bridge.as_upstream

    def bind(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        ours = super().bind(fn)
        upstream = functools.cache(functools.partial(self._as_upstream, fn))

        def call(*args: Any, **kwargs: Any) -> Any:
            if not jit_is_disabled():
                with contextlib.suppress(StaticModule):
                    return ours(*args, **kwargs)
            return upstream()(*args, **kwargs)

        return call

    def trace(self, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        with contextlib.suppress(StaticModule):
            return super().trace(fn, args, dict(kwargs))
        return self._as_upstream(fn).trace(*args, **kwargs)


class NnxJitted(Jitted[..., Any]):
    """What `safetrain.nnx.jit` returns. It has the methods of Flax's."""

    __slots__ = ()

    def _set_up(self, fun: Callable[..., Any], options: dict[str, Any]) -> tuple[Dispatching, Any]:
        bridge, named = Bridge(fun, options), jaxs_own(fun, {})
        policy, guard = self._policy_and_guard(bridge.options, getattr(named, "__qualname__", ""))
        policy = dataclasses.replace(policy, hides_nodes=True)
        if has_statics(options):
            return _StaticDispatcher(bridge, policy, guard), named
        return GraphDispatcher(bridge, policy, guard), named

    @property
    def fun(self) -> Callable[..., Any]:
        return self._fun

    @property
    def jitted_fn(self) -> "NnxJitted":
        """Flax's programs are counted and cleared through this."""
        return self

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result."""
        fun, options, _ = self._arguments()
        return flax_jit(fun, **options).eval_shape(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        # Not a method: Flax's transformations refuse those of modules.
        return self if instance is None else functools.partial(self, instance)

    def __repr__(self) -> str:
        return f"<safetrain.nnx.jit of {self.__qualname__}>"


def jit(fun: Any = _NOT_GIVEN, **options: Any) -> Any:
    """`flax.nnx.jit`, compiling once per program, and without a walk over the graph in each call.

    It takes the same arguments and means the same: see `help(flax.nnx.jit)`. A rebuilt model, or
    one with other numbers, is traced and shares the program, as under `safetrain.jit`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from safetrain import nnx
        >>> forward = nnx.jit(lambda model, x: model(x))
        >>> model = nnx.Dropout(1.0, rngs=nnx.Rngs(0))
        >>> forward(model, jnp.ones(2)).tolist()
        [0.0, 0.0]
        >>> model.eval()
        >>> forward(model, jnp.ones(2)).tolist()
        [1.0, 1.0]
    """
    return jit_as(NnxJitted, fun, **options)


def jit_as(kind: type[NnxJitted], fun: Any = _NOT_GIVEN, **options: Any) -> Any:
    """`jit`, giving a function of this `kind`."""
    _SIGNATURE.bind(fun, **options)
    defaults = {name: each.default for name, each in _SIGNATURE.parameters.items()}
    options = given_options({k: v for k, v in options.items() if v is not defaults[k]})
    options.setdefault("graph", nnx.set_graph_mode.current_value())
    options.setdefault("graph_updates", nnx.set_graph_updates.current_value())
    if fun is _NOT_GIVEN:
        return functools.partial(jit_as, kind, **options)
    if not flax_is_as_assumed():
        logging.getLogger("safetrain").warning(FLAX_CHANGED)
    elif not _is_method_of_module(fun):  # Which Flax refuses.
        return kind(fun, options)
    return flax_jit(fun, **options)


vars(jit)["__signature__"] = _SIGNATURE


def _is_method_of_module(fun: Any) -> bool:
    while isinstance(fun, functools.partial):
        fun = fun.func
    return inspect.ismethod(fun) and isinstance(fun.__self__, nnx.Module)
