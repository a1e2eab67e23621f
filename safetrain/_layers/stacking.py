"""Convert variables and optimizer state between a `Repeat` and the unrolled `Sequential`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from safetrain._support import difference, type_name
from safetrain.errors import InvalidArgumentError

Path = str | Sequence[str | int]


class LinenNaming:
    """How Linen names a Sequential's layers and annotates a stacked axis."""

    def __init__(self, axis_name: str | None) -> None:
        self._annotation = {nn.PARTITION_NAME: axis_name}

    def layers(self, node: Mapping[Any, Any]) -> dict[int, Any] | None:
        numbers = [str(name).removeprefix("layers_") for name in node]
        if not all(number.isdigit() and f"layers_{number}" in node for number in numbers):
            return None
        return {int(number): node[f"layers_{number}"] for number in numbers}

    def unrolled(self, layers: list[Any]) -> dict[Any, Any]:
        return {f"layers_{i}": layer for i, layer in enumerate(layers)}

    def add_axis(self, tree: Any) -> Any:
        return nn.meta.add_axis(tree, 0, self._annotation)

    def remove_axis(self, tree: Any) -> Any:
        return nn.meta.remove_axis(tree, 0, self._annotation)


def stack_layers(tree: Any, path: Path = (), axis_name: str | None = None) -> Any:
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


def unstack_layers(tree: Any, path: Path = (), axis_name: str | None = None) -> Any:
    """The inverse of `stack_layers`.

    Examples:
        >>> import numpy as np, safetrain
        >>> safetrain.unstack_layers({"block": {"w": np.array([[1], [2]])}})
        {'layers_0': {'w': array([1])}, 'layers_1': {'w': array([2])}}
    """
    return unstack(tree, path, LinenNaming(axis_name))


def stack(tree: Any, path: Path, naming: LinenNaming) -> Any:
    def convert(node: Any) -> Any:
        layers = naming.layers(node) or {}
        ordered = [layers.get(i, {}) for i in range(max(layers) + 1)]
        return {"block": naming.add_axis(stack_trees(ordered))}

    return _convert(tree, path, lambda node: bool(naming.layers(node)), convert, "Sequential")


def stack_trees(layers: list[Any]) -> Any:
    """One tree whose leaves are those of `layers`, stacked. Host arrays stay on the host."""

    def types(layer: Any) -> dict[str, str]:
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


def unstack(tree: Any, path: Path, naming: LinenNaming) -> Any:
    def is_repeat(node: Any) -> bool:
        return list(node) == ["block"]

    sizes: set[tuple[int, ...]] = set()

    def measure(node: Any) -> Any:
        sizes.update(np.shape(leaf)[:1] for leaf in jax.tree.leaves(node))
        return node

    _convert(tree, path, is_repeat, measure, "Repeat")
    if len(sizes) != 1 or () in sizes:
        raise InvalidArgumentError(
            f"The arrays under path {path!r} have leading dimensions {sorted(sizes)}, not one row "
            "for each layer. State that an optimizer keeps for a whole array cannot be split: "
            "convert the parameters and initialise that optimizer again."
        )
    ((n,),) = sizes

    def convert(node: Any) -> Any:
        block = naming.remove_axis(node["block"])
        return naming.unrolled([jax.tree.map(lambda x, i=i: x[i], block) for i in range(n)])

    return _convert(tree, path, is_repeat, convert, "Repeat")


def _convert(
    tree: Any, path: Path, matches: Callable[[Any], bool], convert: Callable[[Any], Any], what: str
) -> Any:
    """Convert the node at `path` in each copy of the model's tree that `tree` holds."""
    names = (
        [name for name in path.split("/") if name] if isinstance(path, str) else [*map(str, path)]
    )
    converted = []

    def at_path(node: Any, names: list[str]) -> Any:
        if not isinstance(node, Mapping):
            return None
        if not names:
            return _rebuild(node, convert(node)) if node and matches(node) else None
        key = next((key for key in node if str(key) == names[0]), None)
        child = None if key is None else at_path(node[key], names[1:])
        return None if child is None else _rebuild(node, {**node, key: child})

    def visit(node: Any) -> Any:
        if not isinstance(node, Mapping):
            return node
        if hasattr(node, "raw_mapping"):  # An nnx.State, whose inner levels are plain dicts.
            return _rebuild(node, visit(dict(node.raw_mapping)))
        if (result := at_path(node, names)) is not None:
            converted.append(True)
            return result
        # Not the model's root: a dict of collections, say. Numbered layers are inside a model.
        inside = {key for key in node if str(key).startswith("layers") or key == "block"}
        return _rebuild(node, {k: v if k in inside else search(v) for k, v in node.items()})

    def search(tree: Any) -> Any:
        return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, Mapping))

    result = search(tree)
    if not converted:
        raise InvalidArgumentError(
            f"tree has no {what}'s variables at path {path!r}. Give the names from the model "
            "down to it, without the collection, such as 'encoder/layers_1'."
        )
    return result


def _rebuild(like: Any, items: dict[Any, Any]) -> Any:
    return type(like)(items)
