"""Which of a model's arrays `wrt` selects for training, and how an optimizer sees them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from safetrain._models.cycles import freeing_cycles
from safetrain._models.form import Form, Leaf, PlainPath, is_nnx, plain_path
from safetrain._models.optional_nnx import nnx
from safetrain._support import is_array, is_inexact
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError


def trained_leaves(params: PyTree, leaves: list[Leaf], wrt: PyTree) -> list[bool]:
    """For each of the `leaves` of `params`, whether to train it."""
    choices = _choices(True if wrt is None else wrt)

    def is_trained(leaf: Leaf) -> bool:
        path = _text(leaf.path)
        prefix = next((path[:n] for n in range(len(path) + 1) if path[:n] in choices), None)
        if not is_inexact(leaf.value):
            return False
        if prefix is None:
            raise InvalidArgumentError(
                f"wrt has no entry for {'/'.join(('params', *path))}. Give it the keys of params, "
                "with True or False for each part."
            )
        return _selects(choices[prefix], leaf)

    if () not in choices:
        _check_keys(params, choices)
        _check_shared(params, leaves, is_trained)
    return [is_trained(leaf) for leaf in leaves]


def optimizers_view(params: PyTree, form: Form, is_trained: list[bool]) -> PyTree:
    """`params` as an optimizer sees it, with each trained leaf's number, and None for any other.

    An NNX module becomes its pure `State` of trained Variables. To see where each array ends up in
    that, a model is built with an empty marker in the place of each.
    """
    markers = [np.empty(0) for _ in is_trained]
    pending = {id(marker): i for i, marker in enumerate(markers) if is_trained[i]}

    def is_pending(path: PlainPath, entry: PyTree) -> bool:
        return any(id(x) in pending for x in jax.tree.leaves(entry))

    def opened(node: object) -> PyTree:
        if not isinstance(node, nnx.Pytree):
            return node
        with freeing_cycles():
            return nnx.as_pure(nnx.state(node, is_pending))

    marked = form.join(markers)
    # A module inside a pytree stays a module if it can, so that masks made from `params` fit.
    marked = opened(marked) if isinstance(params, nnx.Module) else jax.tree.map(opened, marked)
    return jax.tree.map(lambda marker: pending.pop(id(marker), None), marked)


def _choices(wrt: PyTree) -> dict[PlainPath, object]:
    """A bool or a filter, for each part of the model that `wrt` names."""

    def is_choice(node: object) -> bool:
        if isinstance(node, tuple | list):  # To NNX, a sequence of filters is one filter.
            return not any(map(_is_bool, jax.tree.leaves(node))) and jax.tree_util.all_leaves(node)
        return node is None or isinstance(node, nnx.Variable)

    return {
        _text(plain_path(keys)): choice.get_value() if isinstance(choice, nnx.Variable) else choice
        for keys, choice in jax.tree.leaves_with_path(wrt, is_choice)
    }


def _selects(choice: Any, leaf: Leaf) -> bool:
    if _is_bool(choice):
        return bool(choice) and _is_parameter(leaf)
    try:
        # A function is its own predicate, even where NNX cannot be imported.
        is_function = callable(choice) and not isinstance(choice, type)
        predicate = choice if is_function else nnx.filterlib.to_predicate(choice)
        return bool(predicate(leaf.path, leaf.value if leaf.variable is None else leaf.variable))
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"wrt holds {choice!r}, which is neither a bool nor an NNX filter ({error}). Pass "
            "a Variable type, a function of (path, value), or a tree of bools."
        ) from error


def _is_parameter(leaf: Leaf) -> bool:
    if leaf.in_module:
        return isinstance(leaf.variable, nnx.Param)
    return not isinstance(leaf.variable, nnx.BatchStat)


def _check_keys(params: PyTree, choices: dict[PlainPath, object]) -> None:
    """A misspelt key must not pass for a part that was asked for."""
    known = {path[:n] for path, _ in _every_path(params) for n in range(len(path) + 1)}
    for path, choice in choices.items():
        if path not in known and _is_bool(choice):
            raise InvalidArgumentError(
                f"wrt has an entry for {'/'.join(path)}, but params has nothing there. Give it "
                "the keys of params."
            )


def _check_shared(params: PyTree, leaves: list[Leaf], is_trained: Callable[[Leaf], bool]) -> None:
    """A Variable that two parts of `params` share cannot be both trained and frozen."""
    by_variable = {id(leaf.variable): leaf for leaf in leaves if leaf.variable is not None}
    for path, value in _every_path(params):
        leaf = by_variable.get(id(value))
        if leaf is None or path == _text(leaf.path)[: len(path)]:
            continue
        if is_trained(leaf) != is_trained(leaf._replace(path=path)):
            raise InvalidArgumentError(
                f"wrt both trains and freezes one Variable, which {'/'.join(path)} shares with "
                f"{'/'.join(_text(leaf.path))}. Choose the same for both."
            )


def _every_path(params: PyTree) -> list[tuple[PlainPath, object]]:
    """Each leaf of `params`. What several of its NNX objects share is listed under each."""
    found = []
    for keys, node in jax.tree.leaves_with_path(params, lambda x: x is None or is_nnx(x)):
        inside = nnx.iter_graph(node) if isinstance(node, nnx.Pytree) else [((), node)]
        found += [(_text((*plain_path(keys), *path)), value) for path, value in inside]
    return found


def _text(path: PlainPath) -> PlainPath:
    return tuple(map(str, path))


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool) or (is_array(value) and value.dtype == "bool" and not value.ndim)
