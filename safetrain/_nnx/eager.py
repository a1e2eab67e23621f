"""NNX's un-jitted code, compiled once and leaving no arrays for the collector.

Under a transformation, and so inside `jit`, all of these are Flax's own.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from flax import nnx
from flax.typing import Missing

from safetrain._compile.eager import run_eagerly
from safetrain._jax.intercept import untransformed
from safetrain._models.cycles import freeing_cycles
from safetrain._types import Function

M = TypeVar("M")


def compiled_once(upstream: Function) -> Function:
    """`upstream`, with its control flow run through the cache."""

    @functools.wraps(upstream)
    def call(*args: object, **kwargs: object) -> object:
        if not untransformed():
            return upstream(*args, **kwargs)
        with freeing_cycles():
            return run_eagerly(upstream, *args, **kwargs)

    return call


def transformation(upstream: Function) -> Function:
    """`upstream`, which transforms a function, with `compiled_once` around what it returns."""
    first = next(iter(inspect.signature(upstream).parameters))

    @functools.wraps(upstream)
    def transform(*args: object, **kwargs: object) -> object:
        made, fun = upstream(*args, **kwargs), args[0] if args else kwargs.get(first, Missing)
        is_decorator = fun is Missing or isinstance(fun, Missing)
        return transformation(made) if is_decorator else compiled_once(made)

    return transform


def leaving_no_cycles(upstream: Function) -> Function:
    """`upstream`, followed by freeing the arrays that it left in reference cycles."""

    @functools.wraps(upstream)
    def call(*args: object, **kwargs: object) -> object:
        with freeing_cycles():
            return upstream(*args, **kwargs)

    return call


def _stands_for(upstream: type) -> Callable[[type[M]], type[M]]:
    """Make every instance of Flax's class count as one of ours, as ours count as Flax's."""

    def decorate(ours: Any) -> Any:
        def is_subclass(cls: type, other: type) -> bool:
            return (cls is ours and upstream in other.__mro__) or NotImplemented

        ours.__subclasshook__ = classmethod(is_subclass)
        ours.__doc__ = upstream.__doc__
        ours.__module__ = "safetrain.nnx"  # What pickles store.
        return ours

    return decorate


@_stands_for(nnx.RNN)
class RNN(nnx.RNN):
    __call__ = compiled_once(nnx.RNN.__call__)


@_stands_for(nnx.Optimizer)
class Optimizer(nnx.Optimizer[M]):
    __init__ = leaving_no_cycles(nnx.Optimizer.__init__)
    update = leaving_no_cycles(nnx.Optimizer.update)


@_stands_for(nnx.ModelAndOptimizer)
class ModelAndOptimizer(nnx.ModelAndOptimizer[M]):
    __init__ = leaving_no_cycles(nnx.ModelAndOptimizer.__init__)
    update = leaving_no_cycles(nnx.ModelAndOptimizer.update)
