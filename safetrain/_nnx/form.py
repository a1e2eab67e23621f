"""Take any model apart into a list of arrays and the Python around them, and put it back together.

A model is a pytree, which may hold NNX modules anywhere. Those are taken apart together, as one
graph, so that a Variable that two of them share stays one Variable.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.tree_util import PyTreeDef

from safetrain._jax.traces import is_staging
from safetrain._support import collected, is_array

Path = tuple[Any, ...]
"""The keys, indices and attribute names that lead to an array."""


class Leaf(NamedTuple):
    """One array of a model, or a Python number that stands for one.

    Attributes:
        variable: The NNX Variable that holds it, if one does.
        in_module: Whether it belongs to an NNX module.
    """

    path: Path
    value: Any
    variable: nnx.Variable[Any] | None = None
    in_module: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """All of a model but its arrays.

    Attributes:
        tree: The pytree, down to its NNX objects.
        nodes: Which of that tree's leaves are NNX objects.
        has_modules: Whether any of those is more than a Variable.
        graph: Their graph.
        contents: The structure of `(the tree's other leaves, the graph's state)`.
        statics: The leaves of `contents` that are no arrays, by position.
    """

    tree: PyTreeDef
    nodes: tuple[int, ...]
    has_modules: bool
    graph: Any
    contents: PyTreeDef
    statics: dict[int, Any]

    def join(self, arrays: Sequence[Any]) -> Any:
        """A new model of this form."""
        given, count = iter(arrays), self.contents.num_leaves
        leaves = [self.statics[i] if i in self.statics else next(given) for i in range(count)]
        outer, state = self.contents.unflatten(leaves)
        if self.nodes:
            with freeing_cycles():
                merged = nnx.merge(self.graph, state, copy=True)
                for i in self.nodes:
                    outer[i] = merged.pop(0)
        return self.tree.unflatten(outer)

    def same_as(self, other: "Form") -> bool:
        """Whether the static parts are equal, as `jax.jit` would compare them."""

        def parts(form: Form) -> Any:
            statics = {i: (type(value), value) for i, value in form.statics.items()}
            return form.tree, form.nodes, form.graph, form.contents, statics

        try:
            return bool(parts(self) == parts(other))
        except (TypeError, ValueError):  # A static field holds an array.
            return False


def take_apart(model: Any) -> tuple[Form, list[Leaf]]:
    """The form of `model`, and its arrays in the order that `Form.join` takes them."""
    with_paths, tree = jax.tree.flatten_with_path(model, is_nnx)
    paths, outer = [plain_path(path) for path, _ in with_paths], [leaf for _, leaf in with_paths]
    nodes = tuple(i for i, leaf in enumerate(outer) if is_nnx(leaf))
    # Equinox keeps settings, such as a dropout rate, in Python floats.
    in_equinox = [
        is_equinox(part)
        for part in jax.tree.leaves(model, lambda node: is_nnx(node) or is_equinox(node))
        for _ in jax.tree.leaves(part, is_nnx)
    ]
    found = [
        Leaf(path, leaf) if _is_array(leaf, () if is_setting else (float, complex)) else None
        for path, leaf, is_setting in zip(paths, outer, in_equinox, strict=True)
        if not is_nnx(leaf)
    ]
    graph = state = None
    if nodes:
        with freeing_cycles():
            graph, state = nnx.split([outer[i] for i in nodes])
            for keys, entry in jax.tree.leaves_with_path(state, is_nnx):
                number, *inside = plain_path(keys)
                node = nodes[number]
                found += _leaves_of(entry, (*paths[node], *inside), outer[node])
    values, contents = jax.tree.flatten(([None if is_nnx(x) else x for x in outer], state))
    statics = {i: value for i, value in enumerate(values) if found[i] is None}
    has_modules = any(isinstance(outer[i], nnx.Pytree) for i in nodes)
    return Form(tree, nodes, has_modules, graph, contents, statics), [
        leaf for leaf in found if leaf
    ]


def _leaves_of(entry: Any, path: Path, owner: Any) -> list[Leaf | None]:
    """What one entry of an NNX state holds. None stands for a leaf that is no array."""
    variable = entry if isinstance(entry, nnx.Variable) else None
    return [
        # The first key leads to the Variable's value.
        Leaf((*path, *plain_path(keys[1:])), value, variable, isinstance(owner, nnx.Module))
        if _is_array(value, (int, float, complex))
        else None
        for keys, value in jax.tree.leaves_with_path(entry)
    ]


def _is_array(value: Any, numbers: tuple[type, ...]) -> bool:
    return is_array(value) or isinstance(value, (jax.ShapeDtypeStruct, *numbers))


def is_nnx(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def is_equinox(value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "equinox" for kind in type(value).__mro__)


def plain_path(keys: Sequence[Any]) -> Path:
    """JAX's key path, as the keys themselves."""

    def plain(key: Any) -> Any:
        return next((getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)), key)

    return tuple(map(plain, keys))


def in_eval_mode(tree: Any) -> Any:
    """`tree`, with its modules in eval mode. Those of NNX are changed in place."""

    def flag(keys: Sequence[Any], leaf: Any) -> Any:
        return True if plain_path(keys[-1:]) == ("inference",) and leaf is False else leaf

    def switch(node: Any) -> Any:
        if isinstance(node, nnx.Module):
            node.eval()
        # Equinox's own `inference_mode` fails on a model with an `inference` method.
        return jax.tree.map_with_path(flag, node) if is_equinox(node) else node

    return jax.tree.map(switch, tree, is_leaf=lambda node: is_nnx(node) or is_equinox(node))


def freeing_cycles() -> contextlib.AbstractContextManager[None]:
    """For NNX's graph functions, which leave arrays in reference cycles. A trace has no arrays."""
    return contextlib.nullcontext() if is_staging() else collected()
