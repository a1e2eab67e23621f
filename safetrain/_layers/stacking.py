"""Convert variables and optimizer state between a `Repeat` and the unrolled `Sequential`."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from safetrain._support import difference, map_nodes, type_name
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError

Tree = TypeVar("Tree")
PathToLayers = str | Sequence[str | int]


class Naming(Protocol):
    """How one library names the layers of a Sequential, and annotates a stacked axis."""

    def layers(self, node: Mapping) -> dict[int, PyTree]:
        """Each layer's variables by its number. Empty if `node` is not a Sequential's."""

    def unrolled(self, layers: list[PyTree]) -> dict[str, PyTree]:
        """The inverse of `layers`."""

    def add_axis(self, tree: PyTree) -> PyTree:
        """`tree`, with a new leading axis in its sharding annotations."""

    def remove_axis(self, tree: PyTree) -> PyTree:
        """The inverse of `add_axis`."""


class LinenNaming(NamedTuple):
    """The `Naming` of Linen."""

    axis_name: str | None

    def layers(self, node: Mapping) -> dict[int, PyTree]:
        numbers = [str(name).removeprefix("layers_") for name in node]
        if not all(number.isdigit() and f"layers_{number}" in node for number in numbers):
            return {}
        return {int(number): node[f"layers_{number}"] for number in numbers}

    def unrolled(self, layers: list[PyTree]) -> dict[str, PyTree]:
        return {f"layers_{i}": layer for i, layer in enumerate(layers)}

    def add_axis(self, tree: PyTree) -> PyTree:
        return nn.meta.add_axis(tree, 0, {nn.PARTITION_NAME: self.axis_name})

    def remove_axis(self, tree: PyTree) -> PyTree:
        return nn.meta.remove_axis(tree, 0, {nn.PARTITION_NAME: self.axis_name})


def stack_layers(tree: Tree, path: PathToLayers = (), axis_name: str | None = None) -> Tree:
    """Convert from the layout of `Sequential([Block(), ...])` to that of `Repeat(Block(), n)`.

    Args:
        tree: Variables, parameters, gradients, optimizer state or a whole train state.
        path: The names from the model down to the Sequential, such as `"encoder/layers_1"`.
        axis_name: The Repeat's `axis_name`.

    Examples:
        >>> import numpy as np, safetrain
        >>> unrolled = {"layers_0": {"w": np.array(1)}, "layers_1": {"w": np.array(2)}}
        >>> safetrain.stack_layers(unrolled)
        {'block': {'w': array([1, 2])}}
    """
    return stack(tree, path, LinenNaming(axis_name))


def unstack_layers(tree: Tree, path: PathToLayers = (), axis_name: str | None = None) -> Tree:
    """The inverse of `stack_layers`.

    Examples:
        >>> import numpy as np, safetrain
        >>> safetrain.unstack_layers({"block": {"w": np.array([[1], [2]])}})
        {'layers_0': {'w': array([1])}, 'layers_1': {'w': array([2])}}
    """
    return unstack(tree, path, LinenNaming(axis_name))


def stack(tree: PyTree, path: PathToLayers, naming: Naming) -> PyTree:
    def convert(node: Mapping) -> Mapping | None:
        if not (layers := naming.layers(node)):
            return None
        ordered = [layers.get(i, {}) for i in range(max(layers) + 1)]
        return {"block": naming.add_axis(stack_trees(ordered))}

    return _convert(tree, path, convert, "Sequential")


def stack_trees(layers: list[PyTree]) -> PyTree:
    """One tree whose leaves are those of `layers`, stacked. Host arrays stay on the host."""

    def types(layer: PyTree) -> dict[str, str]:
        leaves = jax.tree.leaves_with_path(layer)
        return {
            jax.tree_util.keystr(path): type_name(x if hasattr(x, "dtype") else np.asarray(x))
            for path, x in leaves
        }

    first = types(layers[0])
    for i, layer in enumerate(layers):
        if problem := difference(first, types(layer)):
            raise InvalidArgumentError(
                f"Layer {i} differs from layer 0: {problem}. Only layers of one kind can be "
                "stacked; put the repeated ones in a Sequential of their own."
            )
    return jax.tree.map(
        lambda *xs: jnp.stack(xs) if isinstance(xs[0], jax.Array) else np.stack(xs), *layers
    )


def unstack(tree: PyTree, path: PathToLayers, naming: Naming) -> PyTree:
    sizes: set[tuple[int, ...]] = set()

    def measure(node: Mapping) -> Mapping | None:
        if list(node) != ["block"]:
            return None
        sizes.update(np.shape(leaf)[:1] for leaf in jax.tree.leaves(node))
        return node

    _convert(tree, path, measure, "Repeat")
    if len(sizes) != 1 or () in sizes:
        raise InvalidArgumentError(
            f"The arrays under path {path!r} have leading dimensions {sorted(sizes)}, not one row "
            "for each layer. State that an optimizer keeps for a whole array cannot be split: "
            "convert the parameters and initialise that optimizer again."
        )
    ((n,),) = sizes

    def convert(node: Mapping) -> Mapping | None:
        if list(node) != ["block"]:
            return None
        block = naming.remove_axis(node["block"])
        return naming.unrolled([jax.tree.map(lambda x, i=i: x[i], block) for i in range(n)])

    return _convert(tree, path, convert, "Repeat")


def _convert(
    tree: PyTree, path: PathToLayers, convert: Callable[[Mapping], Mapping | None], what: str
) -> PyTree:
    """Convert the node at `path` in each copy of the model's tree that `tree` holds.

    `convert` returns None for a node that is not the variables of a `what`.
    """
    names = [*filter(None, path.split("/"))] if isinstance(path, str) else [*map(str, path)]
    converted = []

    def at_path(node: PyTree, names: list[str]) -> PyTree | None:
        if not isinstance(node, Mapping):
            return None
        if not names:
            items = convert(node)
            return None if items is None else _rebuild(node, items)
        key = next((key for key in node if str(key) == names[0]), None)
        child = None if key is None else at_path(node[key], names[1:])
        return None if child is None else _rebuild(node, {**node, key: child})

    def visit(node: Mapping) -> Mapping:
        if hasattr(node, "raw_mapping"):  # An nnx.State, whose inner levels are plain dicts.
            return _rebuild(node, visit(dict(node.raw_mapping)))
        if (result := at_path(node, names)) is not None:
            converted.append(True)
            return result
        # Not the model's root: a dict of collections, say. Numbered layers are inside a model.
        inside = {key for key in node if str(key).startswith("layers") or key == "block"}
        return _rebuild(node, {k: v if k in inside else search(v) for k, v in node.items()})

    def search(tree: PyTree) -> PyTree:
        return map_nodes(Mapping, visit, tree)

    result = search(tree)
    if not converted:
        raise InvalidArgumentError(
            f"tree has no {what}'s variables at path {path!r}. Give the names from the model "
            "down to it, without the collection, such as 'encoder/layers_1'."
        )
    return result


def _rebuild(node: PyTree, items: Mapping) -> Mapping:
    return type(node)(items)
