"""Call each kind of model in one way: `apply(variables, *inputs) -> result, variables after`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen as nn
import jax

from safetrain._nnx.form import in_eval_mode, is_equinox, is_nnx
from safetrain._nnx.optional import nnx
from safetrain.errors import InvalidArgumentError

Apply = Callable[..., tuple[Any, Any]]
"""`variables after` is None if the call cannot have changed them."""

NOT_GIVEN: Any = object()
_Path = tuple[str, ...]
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
    if isinstance(model, nn.Module):
        return functools.partial(_call_linen, model, {("intermediates",)}), variables
    return functools.partial(_call_function, model), variables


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
    return _call_method(in_eval_mode(model), *args, **kwargs), None


def _call_linen(
    model: nn.Module, sown: set[_Path], variables: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`sown` is where calls have been seen to sow. Flax may skip a module that it has traced."""
    is_mutable = kwargs.get("mutable", False) is not False
    watch = nn.intercept_methods(functools.partial(_noting_sow, sown))
    try:
        with watch if is_mutable else contextlib.nullcontext():
            result = model.apply(variables, *args, **kwargs)
    except _WRONG_VARIABLES as error:
        raise InvalidArgumentError(
            "variables do not match the model and its input. Pass the whole result of "
            f"model.init, with every collection. Flax says: {error}"
        ) from error
    if not is_mutable:
        return result, None
    return result, flax.core.copy(variables, _carried(variables, result[1], sown))


def _noting_sow(sown: set[_Path], method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Run a module's method. Flax has no hook for `sow`, but `module` is this call's own copy."""
    module = context.module
    if "sow" in vars(module) or module.scope is None:
        return method(*args, **kwargs)

    def sow(col: str, name: str, *args: Any, **kwargs: Any) -> Any:
        sown.add((col, *module.path, name))
        return type(module).sow(module, col, name, *args, **kwargs)

    vars(module)["sow"] = sow
    try:
        return method(*args, **kwargs)
    finally:
        del vars(module)["sow"]


def _carried(old: Any, new: Any, sown: set[_Path], path: _Path = ()) -> dict[str, Any]:
    """`old`, updated from `new`. What is sown is a record of one call, and would pile up."""
    carried = dict(old)
    for key, value in new.items():
        inner = (*path, key)
        if not any(place[: len(inner)] == inner for place in sown):
            carried[key] = value
        elif inner not in sown and (kept := _carried(old.get(key, {}), value, sown, inner)):
            carried[key] = kept
    return carried
