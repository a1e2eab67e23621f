"""A user's model as trainable arrays, other arrays, and the Python around them."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from safetrain._jax.traces import is_staging
from safetrain._support import collected, is_array
from safetrain.errors import InvalidArgumentError


class Model:
    """Converts between the user's form of a model and `(trainable, rest)`. It holds no array.

    `trainable` is what the optimizer sees: the parameter tree with None for each leaf that has no
    gradient, or an NNX module's `Param`s.
    """

    def __init__(self, params: Any, model_state: Any) -> None:
        self.has_state = model_state is not None
        self.is_nnx = isinstance(params, nnx.Module)
        if self.is_nnx:
            if self.has_state:
                raise InvalidArgumentError(
                    "model_state was given, but an NNX module holds its own. Leave it out."
                )
            with collected():
                self._graph, trainable, *_ = nnx.split(params, nnx.Param, ...)
            self._variables = jax.tree.structure(trainable)
            found = self._variables.num_leaves > 0
        else:
            leaves, self._structure = jax.tree.flatten(params)
            self._trains = _trainable(params)
            self._fixed = {
                i: leaf for i, leaf in enumerate(leaves) if not (self._trains[i] or is_array(leaf))
            }
            found = any(self._trains)
        if not found:
            raise InvalidArgumentError(
                f"params is a {type(params).__name__} without a floating-point array to train. "
                "Pass a pytree of arrays, such as the result of model.init, or an NNX module."
            )

    def split(self, params: Any, model_state: Any) -> tuple[Any, Any]:
        if self.is_nnx:
            with _freeing_cycles():
                _, variables, *rest = nnx.split(params, nnx.Param, ...)
                return nnx.as_pure(variables), rest[0]
        leaves = self._structure.flatten_up_to(params)
        trainable = [leaf if self._trains[i] else None for i, leaf in enumerate(leaves)]
        frozen = [x for i, x in enumerate(leaves) if not self._trains[i] and i not in self._fixed]
        return self._structure.unflatten(trainable), (frozen, model_state)

    def join(self, trainable: Any, rest: Any) -> tuple[Any, Any]:
        """The user's `params` and `model_state`."""
        if self.is_nnx:
            with _freeing_cycles():
                variables = self._variables.unflatten(jax.tree.leaves(trainable))
                return nnx.merge(self._graph, variables, rest, copy=True), None
        trained, frozen = iter(jax.tree.leaves(trainable)), iter(rest[0])
        leaves = [
            self._fixed[i] if i in self._fixed else next(trained if trains else frozen)
            for i, trains in enumerate(self._trains)
        ]
        return self._structure.unflatten(leaves), rest[1]


def _freeing_cycles() -> Any:
    return contextlib.nullcontext() if is_staging() else collected()


def _trainable(params: Any) -> list[bool]:
    """Which leaves to train. Equinox keeps settings, such as a dropout rate, in Python floats."""

    def is_equinox(node: Any) -> bool:
        return any(kind.__module__.startswith("equinox") for kind in type(node).__mro__)

    return [
        jnp.issubdtype(leaf.dtype, np.inexact)
        if is_array(leaf)
        else isinstance(leaf, float | complex) and leaf is node
        for node in jax.tree.leaves(params, is_equinox)
        for leaf in jax.tree.leaves(node)
    ]
