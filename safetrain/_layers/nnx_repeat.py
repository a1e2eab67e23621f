"""`safetrain.nnx.Repeat`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence

import jax
import numpy as np
from flax import nnx

from safetrain._layers import nnx_differences as differences
from safetrain._layers.loop import RepeatBase, check_options, run_layers
from safetrain._layers.nnx_stacking import NnxNaming
from safetrain._layers.stacking import stack_trees
from safetrain._models import refs
from safetrain._support import bind_method, find_nodes, map_nodes
from safetrain._types import Args, Function, Kwargs, PyTree
from safetrain.errors import InvalidArgumentError


class Repeat(RepeatBase, nnx.Module):
    """`n` blocks with stacked variables, applied in turn by one compiled loop.

    It is called as `safetrain.Repeat` is, and has the same methods and options. An `nnx.Rngs`
    passed to the call is drawn from by each layer in turn, as in `nnx.Sequential`.

    Args:
        block: A function from `nnx.Rngs` to a new block, or a list of `n` built blocks.
        n: The number of layers.
        rngs: Forked for each call of `block`.

    Attributes:
        block: One block, each of whose variables has a leading axis of `n`.

    Raises:
        InvalidArgumentError: The blocks compute different things. If they differ only in functions
            or other objects, this is found when it is called.

    Examples:
        >>> import jax.numpy as jnp, safetrain
        >>> from flax import nnx
        >>> deep = safetrain.nnx.Repeat(lambda r: nnx.Linear(4, 4, rngs=r), 12, rngs=nnx.Rngs(0))
        >>> deep(jnp.ones(4)).shape, deep.block.kernel.shape
        ((4,), (12, 4, 4))
    """

    _differences: tuple[differences.Difference, ...] = ()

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
        if found := differences.find_differences(blocks):
            self._differences = nnx.static(found)
        state = refs.restore(stack_trees([refs.read(nnx.state(each)) for each in blocks]))
        self.block = nnx.merge(nnx.graphdef(blocks[0]), NnxNaming(axis_name).add_axis(state))
        self.n, self.remat = n, remat
        self.return_layers, self.axis_name = return_layers, axis_name

    # `nnx.capture` records only the methods that a module's own class holds.
    __call__, inverse = RepeatBase.__call__, RepeatBase.inverse
    in_order, in_reverse = RepeatBase.in_order, RepeatBase.in_reverse

    def _run(self, method: str | Function, reverse: bool, args: Args, kwargs: Kwargs) -> PyTree:
        if "rngs" in kwargs and not _takes_rngs(bind_method(self.block, method)):
            del kwargs["rngs"]
        graph, state = nnx.split(self.block)
        varying = differences.still_different(self.block, self._differences)
        # The layers draw in turn from the streams among the arguments, such as an `nnx.Rngs`.
        streams = list({id(x): x for x in find_nodes(nnx.RngStream, (args, kwargs))}.values())
        streams_graph, drew = nnx.graphdef(streams) if streams else None, False

        def apply(state: nnx.State, shared: PyTree, arguments: PyTree, index: int) -> PyTree:
            """The block as a pure function. `shared` is the state of the random streams."""
            nonlocal drew
            block = nnx.merge(graph, state, copy=True)
            differences.set_attributes(block, varying, index)
            own = [] if streams_graph is None else nnx.merge(streams_graph, shared, copy=True)
            args, kwargs = _restore_streams(arguments, own)
            result = bind_method(block, method)(*args, **kwargs)
            if own and _changes(shared, own):
                drew, shared = True, nnx.state(own)
            return _mark_streams(result, own), _changes(state, block), shared

        def layer(sliced: PyTree, shared: PyTree, args: Args, kwargs: Kwargs) -> PyTree:
            state, index = sliced
            of_index = functools.partial(apply, state, shared, (args, kwargs))
            return differences.run_layer(index, of_index, varying) if varying else of_index(0)

        naming = NnxNaming(self.axis_name)
        indices = np.arange(self.n, dtype=np.int32) if varying else None
        stacked = naming.remove_axis(refs.as_plain(state)), indices
        arguments = _mark_streams((args, kwargs), streams)
        shared = refs.as_plain(nnx.state(streams)) if streams else None
        result, changes, shared = run_layers(self, layer, stacked, arguments, reverse, shared)
        if changes:
            refs.update(self.block, naming.add_axis(changes))
        if drew:  # Otherwise the streams may be an enclosing trace's, and read-only here.
            refs.update(streams, shared)
        return _restore_streams(result, streams)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _StreamMarker:
    """Stands for a random stream among the arguments or results, while the loop holds its state."""

    index: int


def _mark_streams(tree: PyTree, streams: list[nnx.RngStream]) -> PyTree:
    markers = {id(stream): _StreamMarker(i) for i, stream in enumerate(streams)}
    return map_nodes(nnx.RngStream, lambda x: markers.get(id(x), x), tree) if streams else tree


def _restore_streams(tree: PyTree, streams: list[nnx.RngStream]) -> PyTree:
    return map_nodes(_StreamMarker, lambda marker: streams[marker.index], tree) if streams else tree


def _changes(before: nnx.State, node: object) -> nnx.State:
    """The variables of `node` that no longer hold the arrays in the state `before`."""
    old = {path: [*map(id, jax.tree.leaves(v))] for path, v in nnx.to_flat_state(before)}
    now = nnx.to_flat_state(nnx.state(node))
    return nnx.from_flat_state(
        [(path, v) for path, v in now if [*map(id, jax.tree.leaves(v))] != old.get(path)]
    )


def _takes_rngs(fn: Function) -> bool:
    """`nnx.Sequential` passes `rngs` only to the layers that ask for it."""
    parameters = inspect.signature(fn).parameters.values()
    return any(p.name == "rngs" or p.kind is p.VAR_KEYWORD for p in parameters)
