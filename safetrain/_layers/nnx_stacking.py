"""Convert NNX state between a `Repeat` and the unrolled `nnx.Sequential`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
from flax import nnx

from safetrain._layers.stacking import PathToLayers, Tree, stack, unstack
from safetrain._models import refs
from safetrain._support import map_nodes
from safetrain._types import PyTree


class NnxNaming(NamedTuple):
    """The `Naming` of NNX."""

    axis_name: str | None

    def layers(self, node: Mapping) -> dict[int, PyTree]:
        if list(node) != ["layers"] or not all(str(i).isdigit() for i in node["layers"]):
            return {}
        return {int(i): layer for i, layer in node["layers"].items()}

    def unrolled(self, layers: list[PyTree]) -> dict[str, PyTree]:
        return {"layers": dict(enumerate(layers))}

    def add_axis(self, tree: PyTree) -> PyTree:
        return _with_axis_names(tree, lambda names: (self.axis_name, *names))

    def remove_axis(self, tree: PyTree) -> PyTree:
        return _with_axis_names(tree, lambda names: names[1:])


def _with_axis_names(tree: PyTree, change: Callable[[tuple], tuple]) -> PyTree:
    """`tree`, with `change` applied to the sharding annotation of each Variable that has one."""

    def annotate(variable: nnx.Variable) -> nnx.Variable:
        if not (names := variable.get_metadata().get("out_sharding")):
            return variable
        new = change(tuple(names))
        return variable.replace(out_sharding=jax.P(*new) if isinstance(names, jax.P) else new)

    return map_nodes(nnx.Variable, annotate, tree)


def stack_layers(tree: Tree, path: PathToLayers = (), axis_name: str | None = None) -> Tree:
    """`safetrain.stack_layers`, for the `nnx.state` of an `nnx.Sequential` or its optimizer.

    Examples:
        >>> import safetrain
        >>> from flax import nnx
        >>> unrolled = nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(i)) for i in range(3)))
        >>> safetrain.nnx.stack_layers(nnx.state(unrolled))["block"]["kernel"].shape
        (3, 4, 4)
    """
    return refs.restore(stack(refs.read(tree), path, NnxNaming(axis_name)))


def unstack_layers(tree: Tree, path: PathToLayers = (), axis_name: str | None = None) -> Tree:
    """The inverse of `stack_layers`.

    Examples:
        >>> import safetrain
        >>> from flax import nnx
        >>> deep = safetrain.nnx.Repeat(lambda r: nnx.Linear(4, 4, rngs=r), 3, rngs=nnx.Rngs(0))
        >>> list(safetrain.nnx.unstack_layers(nnx.state(deep))["layers"])
        [0, 1, 2]
    """
    return refs.restore(unstack(refs.read(tree), path, NnxNaming(axis_name)))
