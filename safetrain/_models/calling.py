"""Call each kind of model in one way, and find what the call changed."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax

from safetrain._models.form import PlainPath, holds_nnx, in_eval_mode, is_equinox, is_nnx
from safetrain._models.optional_nnx import nnx
from safetrain._support import are_identical, bind_method, find_nodes
from safetrain._types import Args, Function, Kwargs, PyTree
from safetrain.errors import InvalidArgumentError

NOT_GIVEN = object()
_WRONG_VARIABLES = (
    flax.errors.ScopeParamShapeError,
    flax.errors.ScopeParamNotFoundError,
    flax.errors.ScopeCollectionNotFound,
    flax.errors.ScopeVariableNotFoundError,
)


class ChangedInputs(NamedTuple):
    """The result of a call that changed NNX Variables among its inputs, such as `rngs`.

    Attributes:
        values: The new value of each such Variable, by its position among the inputs' Variables.
    """

    result: PyTree
    values: dict[int, PyTree]

    def written_to(self, inputs: PyTree) -> PyTree:
        """The result, once the caller's own `inputs` have the new values."""
        variables = find_nodes(nnx.Variable, inputs)
        for i, value in self.values.items():
            variables[i].set_raw_value(value)
        return self.result


class Forward(NamedTuple):
    """How to call one model.

    Attributes:
        apply: Takes `variables, *args, **kwargs` to the result and the variables after the call.
            The second is None if the call cannot have changed them.
        options: The keywords of every call.
        sets_eval_mode: Whether the variables are a module that is put in eval mode first.
    """

    apply: Callable[..., tuple[PyTree, PyTree | None]]
    options: Kwargs
    sets_eval_mode: bool = False

    def run(
        self, new_variables: Callable[[], PyTree], args: Args, kwargs: Kwargs
    ) -> tuple[PyTree, tuple[PyTree, PyTree] | None]:
        """The result, and the variables before and after a call that can have changed them.

        The result is a `ChangedInputs` if the call changed any of its inputs.
        """

        def prepared() -> PyTree:
            return in_eval_mode(new_variables()) if self.sets_eval_mode else new_variables()

        inputs = [(x, jax.tree.leaves(x)) for x in find_nodes(nnx.Variable, (args, kwargs))]
        try:
            result, after = self.apply(prepared(), *args, **self.options | kwargs)
        except flax.errors.TraceContextError as error:
            if holds_nnx(self.options):
                error.add_note(
                    "The options of inference cannot change. Pass an object that does, such as "
                    "rngs, to each call instead: predict(x, rngs=rngs)."
                )
            raise
        values = {
            i: variable.get_raw_value()
            for i, (variable, old) in enumerate(inputs)
            if not are_identical(jax.tree.leaves(variable), old)
        }
        if values:
            result = ChangedInputs(result, values)
        return result, None if after is None else (_without_sown(prepared()), _without_sown(after))


def forward_and_variables(
    model: object, variables: PyTree, options: Kwargs
) -> tuple[Forward, PyTree]:
    """How to call `model`, and what holds its arrays. For NNX and Equinox, that is the model."""
    if isinstance(model, nnx.Module):
        if variables is not NOT_GIVEN:
            raise InvalidArgumentError(
                "variables was given, but an NNX module holds its own. Call inference(model)."
            )
        apply = functools.partial(_call_function, _call_method)
        return Forward(apply, options, sets_eval_mode=True), model
    if variables is NOT_GIVEN and is_equinox(model):
        return Forward(_call_equinox, options), model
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
        apply = functools.partial(_call_linen, model, {("intermediates",)})
    else:
        apply = functools.partial(_call_function, model)
    return Forward(apply, options), variables


def _without_sown(variables: PyTree) -> PyTree:
    """NNX's `sow` appends to a tuple, which would grow with every call if it were carried."""
    for module in find_nodes(nnx.Module, variables):
        nnx.pop(module, nnx.Intermediate)
    return variables


def _call_function(fn: Function, variables: PyTree, /, *args: object, **kwargs: object) -> PyTree:
    """Changes to NNX objects last. Changes to the containers around them do not, as under `jit`."""
    leaves, tree = jax.tree.flatten(variables, is_nnx)
    result = fn(variables, *args, **kwargs)
    return result, tree.unflatten(leaves) if any(map(is_nnx, leaves)) else None


def _call_method(
    model: object, /, *args: object, method: str | Function = "__call__", **kwargs: object
) -> PyTree:
    return bind_method(model, method)(*args, **kwargs)


def _call_equinox(model: PyTree, /, *args: object, **kwargs: Any) -> tuple[PyTree, None]:
    return _call_method(in_eval_mode(model), *args, **kwargs), None


def _call_linen(
    model: nn.Module, sown: set[PlainPath], variables: PyTree, /, *args: Any, **kwargs: Any
) -> tuple[PyTree, PyTree | None]:
    """`sown` has the paths that any call has sown to, since Flax may skip a traced module."""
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


def _noting_sow(
    sown: set[PlainPath],
    method: Function,
    args: Args,
    kwargs: Kwargs,
    context: nn.module.InterceptorContext,
) -> object:
    """Run a module's method. Flax has no hook for `sow`, but `module` is this call's own copy."""
    module = context.module
    if "sow" in vars(module) or module.scope is None:
        return method(*args, **kwargs)

    def sow(col: str, name: str, *args: Any, **kwargs: Any) -> bool:
        sown.add((col, *module.path, name))
        return type(module).sow(module, col, name, *args, **kwargs)

    vars(module)["sow"] = sow
    try:
        return method(*args, **kwargs)
    finally:
        del vars(module)["sow"]


def _carried(old: Mapping, new: Mapping, sown: set[PlainPath], path: PlainPath = ()) -> dict:
    """`old`, updated from `new`. What is sown is a record of one call, and would pile up."""
    carried = dict(old)
    for key, value in new.items():
        inner = (*path, key)
        if not any(place[: len(inner)] == inner for place in sown):
            carried[key] = value
        elif inner not in sown and (kept := _carried(old.get(key, {}), value, sown, inner)):
            carried[key] = kept
    return carried
