"""`wrt`: which of a model's arrays are trained."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from safetrain._nnx.form import Leaf, Path, is_nnx, plain_path
from safetrain._nnx.optional import nnx
from safetrain._support import is_array
from safetrain.errors import InvalidArgumentError

Test = Callable[[Leaf], bool]


def trained_leaves(params: Any, leaves: list[Leaf], wrt: Any) -> list[bool]:
    """For each of the `leaves` of `params`, whether to train it."""
    choices = _choices(True if wrt is None else wrt)
    tests = {path: _test(choice) for path, choice in choices.items()}

    def is_trained(leaf: Leaf) -> bool:
        path = _text(leaf.path)
        prefix = next((path[:n] for n in range(len(path) + 1) if path[:n] in tests), None)
        if not is_inexact(leaf.value):
            return False
        if prefix is None:
            raise InvalidArgumentError(
                f"wrt has no entry for {'/'.join(('params', *path))}. Give it the keys of params, "
                "with True or False for each part."
            )
        return tests[prefix](leaf)

    if () not in choices:
        _check_keys(params, choices)
        _check_shared(params, leaves, is_trained)
    return [is_trained(leaf) for leaf in leaves]


def is_inexact(value: Any) -> bool:
    dtype = value.dtype if hasattr(value, "dtype") else type(value)
    return jnp.issubdtype(dtype, jnp.inexact)


def _choices(wrt: Any) -> dict[Path, Any]:
    """A bool or a filter, for each part of the model that `wrt` names."""

    def is_choice(node: Any) -> bool:
        if isinstance(node, tuple | list):  # To NNX, a sequence of filters is one filter.
            return not any(map(_is_bool, jax.tree.leaves(node))) and jax.tree_util.all_leaves(node)
        return node is None or isinstance(node, nnx.Variable)

    return {
        _text(plain_path(keys)): choice.get_value() if isinstance(choice, nnx.Variable) else choice
        for keys, choice in jax.tree.leaves_with_path(wrt, is_choice)
    }


def _test(choice: Any) -> Test:
    if _is_bool(choice):
        return lambda leaf: bool(choice) and _is_parameter(leaf)

    def test(leaf: Leaf) -> bool:
        try:
            # A function is its own predicate, even where NNX cannot be imported.
            is_function = callable(choice) and not isinstance(choice, type)
            predicate = choice if is_function else nnx.filterlib.to_predicate(choice)
            return bool(
                predicate(leaf.path, leaf.value if leaf.variable is None else leaf.variable)
            )
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"wrt holds {choice!r}, which is neither a bool nor an NNX filter ({error}). Pass "
                "a Variable type, a function of (path, value), or a tree of bools."
            ) from error

    return test


def _is_parameter(leaf: Leaf) -> bool:
    if leaf.in_module:
        return isinstance(leaf.variable, nnx.Param)
    return not isinstance(leaf.variable, nnx.BatchStat)


def _check_keys(params: Any, choices: dict[Path, Any]) -> None:
    """A misspelt key must not pass for a part that was asked for."""
    known = {path[:n] for path, _ in _every_path(params) for n in range(len(path) + 1)}
    for path, choice in choices.items():
        if path not in known and _is_bool(choice):
            raise InvalidArgumentError(
                f"wrt has an entry for {'/'.join(path)}, but params has nothing there. Give it "
                "the keys of params."
            )


def _check_shared(params: Any, leaves: list[Leaf], is_trained: Test) -> None:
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


def _every_path(params: Any) -> list[tuple[Path, Any]]:
    """Each leaf of `params`. What several of its NNX objects share is listed under each."""
    found = []
    for keys, node in jax.tree.leaves_with_path(params, lambda x: x is None or is_nnx(x)):
        inside = nnx.iter_graph(node) if isinstance(node, nnx.Pytree) else [((), node)]
        found += [(_text((*plain_path(keys), *path)), value) for path, value in inside]
    return found


def _text(path: Path) -> Path:
    return tuple(map(str, path))


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool) or (is_array(value) and value.dtype == "bool" and not value.ndim)
