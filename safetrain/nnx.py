"""`Repeat` and its conversions, for Flax NNX."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from safetrain._compile.snapshot import snapshot
from safetrain._layers import stacking
from safetrain._layers.loop import check_options, run_layers
from safetrain.errors import InvalidArgumentError

__all__ = ["Repeat", "stack_layers", "unstack_layers"]


class Repeat(nnx.Module):
    """`n` blocks with stacked variables, applied in turn by one compiled loop.

    It is called as `safetrain.Repeat` is, and has the same methods and options.

    Args:
        block: A function from `nnx.Rngs` to a new block, or a list of `n` built blocks.
        n: The number of layers.
        rngs: Forked for each call of `block`.

    Attributes:
        block: One block, each of whose variables has a leading axis of `n`.
    """

    def __init__(
        self,
        block: Callable[[nnx.Rngs], nnx.Module] | Sequence[nnx.Module],
        n: int,
        remat: bool | Callable[..., bool] = False,
        return_layers: bool = False,
        axis_name: str | None = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_options(n, remat)
        if isinstance(block, Sequence) and len(block) == n:
            blocks = list(block)
        elif callable(block) and not isinstance(block, nnx.Module) and rngs is not None:
            blocks = [block(rngs.fork()) for _ in range(n)]
        else:
            raise InvalidArgumentError(
                f"block must be a list of n={n} modules, or a function that builds one, since a "
                "built module cannot be initialised again: "
                "Repeat(lambda rngs: Block(rngs=rngs), n, rngs=nnx.Rngs(0))."
            )
        graphs, states = zip(*map(nnx.split, blocks), strict=True)
        state = stacking.stack_trees(list(states))
        for i, graph in enumerate(graphs):
            if graph != graphs[0] and snapshot(graph) != snapshot(graphs[0]):
                raise InvalidArgumentError(
                    f"block {i} differs from block 0 in an attribute that is not a variable, and "
                    "all layers run block 0's code. Keep what differs in an nnx.Variable."
                )
        self.block = nnx.merge(graphs[0], _Layout(axis_name).add_axis(state))
        self.n, self.remat = n, remat
        self.return_layers, self.axis_name = return_layers, axis_name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", False, args, kwargs)

    def in_order(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the block's `method`, a name or a function, from the first layer to the last."""
        return self._run(method, False, args, kwargs)

    def in_reverse(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the block's `method`, a name or a function, from the last layer to the first."""
        return self._run(method, True, args, kwargs)

    def inverse(self, *args: Any, **kwargs: Any) -> Any:
        """Short for `in_reverse("inverse", ...)`."""
        return self._run("inverse", True, args, kwargs)

    def _run(self, method: Any, reverse: bool, args: Any, kwargs: Any) -> Any:
        graph, state = nnx.split(self.block)
        layout = _Layout(self.axis_name)
        result, changes = run_layers(
            functools.partial(_apply, graph, getattr(method, "__func__", method)),
            (layout.remove_axis(state),),
            args,
            kwargs,
            n=self.n,
            remat=self.remat,
            reverse=reverse,
            return_layers=self.return_layers,
        )
        if changes:
            nnx.update(self.block, layout.add_axis(changes))
        return result


def _apply(graph: Any, method: Any, state: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    before = {path: [*map(id, jax.tree.leaves(v))] for path, v in nnx.to_flat_state(state[0])}
    block = nnx.merge(graph, state[0], copy=True)
    fn = getattr(block, method) if isinstance(method, str) else functools.partial(method, block)
    result = fn(*args, **kwargs)
    changed = [
        (path, variable)
        for path, variable in nnx.to_flat_state(nnx.state(block))
        if [*map(id, jax.tree.leaves(variable))] != before.get(path)
    ]
    return result, nnx.from_flat_state(changed)


class _Layout(stacking.LinenLayout):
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
    """`safetrain.stack_layers`, for the `nnx.state` of an `nnx.Sequential` or its optimizer."""
    return stacking.stack(tree, path, _Layout(axis_name))


def unstack_layers(tree: Any, path: stacking.Path = (), axis_name: str | None = None) -> Any:
    """The inverse of `stack_layers`."""
    return stacking.unstack(tree, path, _Layout(axis_name))
