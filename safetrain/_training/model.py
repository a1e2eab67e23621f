"""A user's `params` and `model_state` as one numbered list of arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from safetrain._nnx.cycles import freeing_cycles
from safetrain._nnx.form import Form, Leaf, Path, plain_path, take_apart
from safetrain._nnx.optional import nnx
from safetrain._support import difference, refuse_masked, type_name
from safetrain._training.placement import is_key
from safetrain._training.selection import trained_leaves
from safetrain.errors import InvalidArgumentError

Name = tuple[str, ...]
"""What an array is called in errors and checkpoints, such as `("params", "dense", "kernel")`."""

Numbered = dict[int, Any]
"""Some of a model's arrays, by their numbers."""


class Model:
    """Converts between the user's model and its arrays. It holds none of them.

    Attributes:
        names: Of all arrays: those of `params`, then those of `model_state`.
        trained: The numbers of those that are trained, in the order of `tree`.
        tree: Their structure as the optimizer sees it: that of `params`, with None for each other
            leaf. For one NNX module, its pure `State` of trained Variables.
        frozen: The numbers of those that `wrt` leaves out.
        state: The numbers of those in `model_state`.
    """

    def __init__(
        self, params: Any, model_state: Any, wrt: Any, form: Form, leaves: list[Leaf]
    ) -> None:
        self.has_state = model_state is not None
        if self.has_state and isinstance(params, nnx.Module):
            raise InvalidArgumentError(
                "model_state was given, but an NNX module holds its own. Leave it out."
            )
        self._form = form
        state, self._state_tree = jax.tree.flatten_with_path(model_state)
        self._paths = [leaf.path for leaf in leaves]
        self.state = range(len(leaves), len(leaves) + len(state))
        self.names = distinct_names(
            [("params", *path) for path in self._paths]
            + [("model_state", *plain_path(keys)) for keys, _ in state]
        )
        is_trained = trained_leaves(params, leaves, wrt)
        if not any(is_trained):
            raise _nothing_to_train(params, wrt)
        self.frozen = [i for i, trains in enumerate(is_trained) if wrt is not None and not trains]
        self.tree, self.trained = self._optimizers_view(params, leaves, is_trained)

    def join(self, *parts: Numbered) -> tuple[Any, Any]:
        """The user's `params` and `model_state`. Later `parts` override earlier ones."""
        arrays = {i: array for part in parts for i, array in part.items()}
        return self._form.join([arrays[i] for i in range(self.state.start)]), self.state_of(arrays)

    def state_of(self, arrays: Numbered) -> Any:
        return self._state_tree.unflatten([arrays[i] for i in self.state])

    def numbered(self, trainable: Iterable[Any]) -> Numbered:
        return dict(zip(self.trained, trainable, strict=True))

    def changes(self, params: Any, before: Numbered) -> Numbered:
        """The arrays that a call put into the NNX Variables of `params`, which `join` made.

        What it added, as `sow` does, has no place among the arrays and is dropped.
        """
        if not self._form.nodes:
            return {}
        now: dict[Path, Any] = {
            leaf.path: leaf.value
            for leaf in take_apart(params)[1]
            if leaf.in_module or leaf.variable is not None
        }
        found = {i: now.get(path, before[i]) for i, path in enumerate(self._paths)}
        return {i: array for i, array in found.items() if array is not before[i]}

    def _optimizers_view(
        self, params: Any, leaves: Sequence[Leaf], is_trained: Sequence[bool]
    ) -> tuple[Any, list[int]]:
        """Build a model around markers, to see where each array ends up."""
        markers = [np.empty(0) for _ in leaves]
        pending = {id(marker): i for i, marker in enumerate(markers) if is_trained[i]}

        def is_pending(path: Path, entry: Any) -> bool:
            return any(id(x) in pending for x in jax.tree.leaves(entry))

        def opened(node: Any) -> Any:
            if not isinstance(node, nnx.Pytree):
                return node
            with freeing_cycles():
                return nnx.as_pure(nnx.state(node, is_pending))

        marked = self._form.join(markers)
        # A module inside a pytree stays a module if it can, so that masks made from `params` fit.
        marked = opened(marked) if isinstance(params, nnx.Module) else jax.tree.map(opened, marked)
        numbers = jax.tree.map(lambda marker: pending.pop(id(marker), None), marked)
        trained, tree = jax.tree.flatten(numbers)
        return tree, trained


def split_model(params: Any, model_state: Any, wrt: Any) -> tuple[Model, Numbered]:
    """The model, and the caller's own arrays."""
    form, leaves = take_apart(params)
    arrays = [*(leaf.value for leaf in leaves), *jax.tree.leaves(model_state)]
    model = Model(params, model_state, wrt, form, leaves)
    for name, array in zip(model.names, arrays, strict=True):
        refuse_masked(array, "/".join(name))
    return model, dict(enumerate(arrays))


def distinct_names(paths: Iterable[Path]) -> list[Name]:
    """Orbax joins keys with dots, so `{"a.b": x, "a": {"b": y}}` needs a suffix on one of them."""
    names, taken = [], set()
    for path in paths:
        name = tuple(map(str, path))
        while (joined := ".".join(name).replace("/", ".")) in taken:
            name = (*name[:-1], name[-1] + "~")
        taken.add(joined)
        names.append(name)
    return names


def named_leaves(first: str, tree: Any) -> dict[Name, Any]:
    """The leaves of `tree` in order, under names that start with `first`."""
    found = jax.tree.leaves_with_path(tree)
    names = distinct_names((first, *plain_path(keys)) for keys, _ in found)
    return {name: leaf for name, (_, leaf) in zip(names, found, strict=True)}


def type_difference(expected: dict[Name, Any], given: dict[Name, Any]) -> str | None:
    """The first way in which two sets of arrays differ in name, shape or dtype, in words."""

    def types(arrays: dict[Name, Any]) -> dict[str, str]:
        return {"/".join(name): _stored_type(array) for name, array in arrays.items()}

    return difference(types(expected), types(given))


def _stored_type(array: Any) -> str:
    if is_key(array):
        array = jax.eval_shape(jax.random.key_data, array)
    return type_name(array if hasattr(array, "dtype") else np.asarray(array))


def _nothing_to_train(params: Any, wrt: Any) -> InvalidArgumentError:
    if wrt is not None:
        return InvalidArgumentError(
            "wrt selects no floating-point array of params, so there is nothing to train. Check "
            "that the model has Variables of that type, or that the tree has a True."
        )
    return InvalidArgumentError(
        f"params is a {type(params).__name__} without a floating-point array to train. Pass a "
        "pytree of arrays, such as the result of model.init, or an NNX module."
    )
