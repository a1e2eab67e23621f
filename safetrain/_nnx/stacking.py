"""Convert NNX state between a `Repeat` and the unrolled `nnx.Sequential`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from safetrain._layers import stacking
from safetrain._nnx import refs


class NnxNaming(stacking.LinenNaming):
    """How NNX names a Sequential's layers and annotates a stacked axis."""

    def __init__(self, axis_name: str | None) -> None:
        self.axis_name = axis_name

    def layers(self, node: Mapping[Any, Any]) -> dict[int, Any] | None:
        if list(node) != ["layers"] or not all(str(i).isdigit() for i in node["layers"]):
            return None
        return {int(i): layer for i, layer in node["layers"].items()}

    def unrolled(self, layers: list[Any]) -> dict[Any, Any]:
        return {"layers": dict(enumerate(layers))}

    def add_axis(self, tree: Any) -> Any:
        return self._annotate(tree, lambda names: (self.axis_name, *names))

    def remove_axis(self, tree: Any) -> Any:
        return self._annotate(tree, lambda names: tuple(names)[1:])

    def _annotate(self, tree: Any, change: Callable[[Any], Any]) -> Any:
        def annotate(node: Any) -> Any:
            names = node.get_metadata().get("out_sharding") if is_variable(node) else None
            if not names:
                return node
            changed = jax.P(*change(names)) if isinstance(names, jax.P) else change(names)
            return node.replace(out_sharding=changed)

        def is_variable(node: Any) -> bool:
            return isinstance(node, nnx.Variable)

        return jax.tree.map(annotate, tree, is_leaf=is_variable)


def stack_layers(tree: Any, path: stacking.Path = (), axis_name: str | None = None) -> Any:
    """`safetrain.stack_layers`, for the `nnx.state` of an `nnx.Sequential` or its optimizer.

    Examples:
        >>> import safetrain
        >>> from flax import nnx
        >>> unrolled = nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(i)) for i in range(3)))
        >>> safetrain.nnx.stack_layers(nnx.state(unrolled))["block"]["kernel"].shape
        (3, 4, 4)
    """
    return refs.closed(stacking.stack(refs.opened(tree), path, NnxNaming(axis_name)))


def unstack_layers(tree: Any, path: stacking.Path = (), axis_name: str | None = None) -> Any:
    """The inverse of `stack_layers`.

    Examples:
        >>> import safetrain
        >>> from flax import nnx
        >>> deep = safetrain.nnx.Repeat(lambda r: nnx.Linear(4, 4, rngs=r), 3, rngs=nnx.Rngs(0))
        >>> list(safetrain.nnx.unstack_layers(nnx.state(deep))["layers"])
        [0, 1, 2]
    """
    return refs.closed(stacking.unstack(refs.opened(tree), path, NnxNaming(axis_name)))
