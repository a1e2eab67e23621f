"""`safetrain.nnx.jit`."""

import contextlib
import functools
import inspect
import logging
from typing import Any

from flax import nnx

from safetrain._compile.dispatch import Dispatching
from safetrain._compile.function_state import FunctionState
from safetrain._compile.jit import Jitted, given_options, has_statics, upstream_jit
from safetrain._compile.statics import StaticDispatcher
from safetrain._jax.settings import jit_is_disabled
from safetrain._nnx.bridge import Bridge
from safetrain._nnx.dispatch import GraphDispatcher, StaticModule
from safetrain._nnx.internals import FLAX_CHANGED, flax_is_as_assumed, flax_jit
from safetrain._types import Args, Function, Kwargs, PyTree

_SIGNATURE = inspect.signature(flax_jit)
_NOT_GIVEN = _SIGNATURE.parameters["fun"].default


class _StaticDispatcher(StaticDispatcher[GraphDispatcher]):
    """Hides static arguments from Flax. If one holds a module, the call is left to Flax's jit."""

    def __init__(self, bridge: Bridge, state: FunctionState) -> None:
        super().__init__(state, functools.partial(GraphDispatcher, bridge))
        self._as_upstream = bridge.as_upstream

    def bind(self, fn: Function) -> Function:
        upstream = functools.cache(functools.partial(self._as_upstream, fn))

        def call(*args: object, **kwargs: object) -> PyTree:
            if not jit_is_disabled():
                with contextlib.suppress(StaticModule):
                    return self.call(fn, args, kwargs)
            return upstream()(*args, **kwargs)

        return call

    def trace(self, fn: Function, args: Args, kwargs: Kwargs) -> Any:
        with contextlib.suppress(StaticModule):
            return super().trace(fn, args, kwargs)
        return self._as_upstream(fn).trace(*args, **kwargs)


class NnxJitted(Jitted[..., Any]):
    """What `safetrain.nnx.jit` returns. It has the methods of Flax's."""

    __slots__ = ()

    def _set_up(self, fun: Function, options: Kwargs) -> tuple[Dispatching, Function]:
        bridge, named = Bridge(fun, options), upstream_jit(fun, {})
        state = self._function_state(bridge.options, getattr(named, "__qualname__", ""))
        state.hides_nodes = True
        if has_statics(options):
            return _StaticDispatcher(bridge, state), named
        return GraphDispatcher(bridge, state), named

    @property
    def fun(self) -> Function:
        return self._fun

    @property
    def jitted_fn(self) -> "NnxJitted":
        """Flax's programs are counted and cleared through this."""
        return self

    def eval_shape(self, /, *args: object, **kwargs: object) -> PyTree:
        """The shapes and dtypes of the result."""
        fun, options, _ = self._arguments()
        return flax_jit(fun, **options).eval_shape(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        # Not a method: Flax's transformations refuse those of modules.
        return self if instance is None else functools.partial(self, instance)

    def __repr__(self) -> str:
        return f"<safetrain.nnx.jit of {self.__qualname__}>"


def jit(fun: Function = _NOT_GIVEN, **options: object) -> Function:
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


def jit_as(kind: type[NnxJitted], fun: Function = _NOT_GIVEN, **options: Any) -> Function:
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
    elif not _is_method_of_module(fun):  # Flax refuses such a method, in its own words.
        return kind(fun, options)
    return flax_jit(fun, **options)


vars(jit)["__signature__"] = _SIGNATURE


def _is_method_of_module(fun: object) -> bool:
    while isinstance(fun, functools.partial):
        fun = fun.func
    return inspect.ismethod(fun) and isinstance(fun.__self__, nnx.Module)
