"""A user's `params` and `model_state` as one numbered list of arrays."""

from collections.abc import Iterable, Mapping
from enum import Enum
from types import FunctionType

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from safetrain._compile.keys import is_plain
from safetrain._compile.weak_trees import kept_alive_by
from safetrain._models.form import (
    Form,
    HoldsStructures,
    Leaf,
    PlainPath,
    form_and_leaves,
    is_equinox,
    plain_path,
)
from safetrain._models.optional_nnx import nnx
from safetrain._models.selection import optimizers_view, trained_leaves
from safetrain._support import difference, refuse_masked, type_name
from safetrain._training.placement import is_key
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError

ArrayName = tuple[str, ...]
"""What an array is called in errors and checkpoints, such as `("params", "dense", "kernel")`."""

Numbered = dict[int, jax.Array]
"""Some of a model's arrays, by their numbers. The caller's own may be NumPy's, or Python floats."""

HostArrays = dict[ArrayName, np.ndarray]


class Model(HoldsStructures):
    """Converts between the user's model and its arrays. It holds none of them.

    Pickles of a `StepState` name this class and its attributes.

    Attributes:
        names: The name of each array: first those of `params`, then those of `model_state`.
        trained: The numbers of the trained arrays, in the order of `tree`.
        tree: The structure in which the optimizer sees the trained arrays.
        frozen: The numbers of the arrays that `wrt` leaves out.
        state: The numbers of the arrays in `model_state`.
    """

    def __init__(
        self, params: PyTree, model_state: PyTree, wrt: PyTree, form: Form, leaves: list[Leaf]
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
        self.trained, self.tree = jax.tree.flatten(optimizers_view(params, form, is_trained))

    def join(self, *parts: Mapping[int, ArrayLike]) -> tuple[PyTree, PyTree]:
        """The user's `params` and `model_state`. Later `parts` override earlier ones."""
        arrays = {i: array for part in parts for i, array in part.items()}
        return self._form.join([arrays[i] for i in range(self.state.start)]), self.state_of(arrays)

    def state_of(self, arrays: Mapping[int, ArrayLike]) -> PyTree:
        return self._state_tree.unflatten([arrays[i] for i in self.state])

    def is_immutable(self) -> bool:
        """Whether its static fields are known to be values that nobody can change in place."""

        def is_container(value: object) -> bool:
            return isinstance(value, tuple | PyTreeDef)

        def is_constant(value: object) -> bool:
            if isinstance(value, FunctionType | Enum):  # A deep copy shares these too.
                return True
            if not hasattr(value, "__dict__"):
                return is_plain(value)
            # Every Equinox structure holds an empty object that stands for a missing field.
            return is_equinox(value) and not vars(value)

        form = self._form
        parts = form.tree, form.graph, self._state_tree, *form.statics.values()
        return all(is_container(x) or is_constant(x) for x in kept_alive_by(parts, is_container))

    def numbered(self, trainable: Iterable[jax.Array]) -> Numbered:
        return dict(zip(self.trained, trainable, strict=True))

    def changes(self, params: PyTree, before: Numbered) -> Numbered:
        """The arrays that a call put into the NNX Variables of `params`, which `join` made.

        What the call added, as `sow` does, has no place among the arrays and is dropped.
        """
        if not self._form.nodes:
            return {}
        now = {
            leaf.path: leaf.value
            for leaf in form_and_leaves(params)[1]
            if leaf.in_module or leaf.variable is not None
        }
        found = {i: now.get(path, before[i]) for i, path in enumerate(self._paths)}
        return {i: array for i, array in found.items() if array is not before[i]}


def split_model(params: PyTree, model_state: PyTree, wrt: PyTree) -> tuple[Model, Numbered]:
    """The model, and the caller's own arrays."""
    form, leaves = form_and_leaves(params)
    arrays = [*(leaf.value for leaf in leaves), *jax.tree.leaves(model_state)]
    model = Model(params, model_state, wrt, form, leaves)
    for name, array in zip(model.names, arrays, strict=True):
        refuse_masked(array, "/".join(name))
    return model, dict(enumerate(arrays))


def distinct_names(paths: Iterable[PlainPath]) -> list[ArrayName]:
    """Orbax joins keys with dots, so `{"a.b": x, "a": {"b": y}}` needs a suffix on one of them."""
    names, taken = [], set()
    for path in paths:
        name = tuple(map(str, path))
        while (joined := ".".join(name).replace("/", ".")) in taken:
            name = (*name[:-1], name[-1] + "~")
        taken.add(joined)
        names.append(name)
    return names


def named_leaves(first: str, tree: PyTree) -> dict[ArrayName, jax.Array]:
    """The leaves of `tree` in order, under names that start with `first`."""
    found = jax.tree.leaves_with_path(tree)
    names = distinct_names((first, *plain_path(keys)) for keys, _ in found)
    return {name: leaf for name, (_, leaf) in zip(names, found, strict=True)}


def type_difference(
    expected: Mapping[ArrayName, object], given: Mapping[ArrayName, object]
) -> str | None:
    """The first way in which two sets of arrays differ in name, shape or dtype, in words."""

    def types(arrays: Mapping[ArrayName, object]) -> dict[str, str]:
        return {"/".join(name): _stored_type(array) for name, array in arrays.items()}

    return difference(types(expected), types(given))


def _stored_type(array: object) -> str:
    if is_key(array):
        array = jax.eval_shape(jax.random.key_data, array)
    return type_name(array if hasattr(array, "dtype") else np.asarray(array))


def _nothing_to_train(params: PyTree, wrt: PyTree) -> InvalidArgumentError:
    if wrt is not None:
        return InvalidArgumentError(
            "wrt selects no floating-point array of params, so there is nothing to train. Check "
            "that the model has Variables of that type, or that the tree has a True."
        )
    return InvalidArgumentError(
        f"params is a {type(params).__name__} without a floating-point array to train. Pass a "
        "pytree of arrays, such as the result of model.init, or an NNX module."
    )
