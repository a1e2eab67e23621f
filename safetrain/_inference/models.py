"""Call each kind of model in one way: `apply(variables, *inputs) -> result, variables after`."""

import functools
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen as nn
import jax
from flax import nnx

from safetrain._nnx.form import is_equinox, is_nnx
from safetrain.errors import InvalidArgumentError

Apply = Callable[..., tuple[Any, Any]]
"""`variables after` is None if the call cannot have changed them."""

NOT_GIVEN: Any = object()
_WRONG_VARIABLES = (
    flax.errors.ScopeParamShapeError,
    flax.errors.ScopeParamNotFoundError,
    flax.errors.ScopeCollectionNotFound,
    flax.errors.ScopeVariableNotFoundError,
)


def apply_and_variables(model: Any, variables: Any) -> tuple[Apply, Any]:
    if isinstance(model, nnx.Module):
        if variables is not NOT_GIVEN:
            raise InvalidArgumentError(
                "variables was given, but an NNX module holds its own. Call inference(model)."
            )
        return functools.partial(_call_function, _call_method), model
    if variables is NOT_GIVEN and is_equinox(model):
        return _call_equinox, model
    if not isinstance(model, nn.Module) and not callable(model):
        raise InvalidArgumentError(
            f"model is a {type(model).__name__}. Pass a Linen, NNX or Equinox module, or a "
            "function."
        )
    if variables is NOT_GIVEN:
        raise InvalidArgumentError(
            "variables is missing. Call inference(model, variables), with {} if there are none."
        )
    call = _call_linen if isinstance(model, nn.Module) else _call_function
    return functools.partial(call, model), variables


def _call_function(fn: Callable[..., Any], variables: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Changes to NNX objects last. Changes to the containers around them do not, as under `jit`."""
    leaves, tree = jax.tree.flatten(variables, is_nnx)
    result = fn(variables, *args, **kwargs)
    return result, tree.unflatten(leaves) if any(map(is_nnx, leaves)) else None


def _call_method(model: Any, /, *args: Any, method: Any = "__call__", **kwargs: Any) -> Any:
    if isinstance(method, str):
        return getattr(model, method)(*args, **kwargs)
    return getattr(method, "__func__", method)(model, *args, **kwargs)


def _call_equinox(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    import equinox  # The user's model is made of it.

    return _call_method(equinox.nn.inference_mode(model), *args, **kwargs), None


def _call_linen(model: nn.Module, variables: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = model.apply(variables, *args, **kwargs)
    except _WRONG_VARIABLES as error:
        raise InvalidArgumentError(
            "variables do not match the model and its input. Pass the whole result of "
            f"model.init, with every collection. Flax says: {error}"
        ) from error
    if kwargs.get("mutable", False) is False:
        return result, None
    after = {name: new for name, new in result[1].items() if not _is_sown(name, new, variables)}
    return result, flax.core.copy(variables, after)


def _is_sown(name: str, collection: Any, before: Any) -> bool:
    """`sow` appends to a tuple, which would grow with every call if it were carried."""

    def lengths(tree: Any) -> list[int]:
        parts = jax.tree.leaves(tree, lambda node: type(node) is tuple)
        return [len(part) for part in parts if type(part) is tuple]

    return name == "intermediates" or lengths(collection) != lengths(before.get(name))
