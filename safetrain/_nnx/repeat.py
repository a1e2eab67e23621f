"""`safetrain.nnx.Repeat`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from safetrain._layers.loop import check_options, run_layers
from safetrain._layers.stacking import stack_trees
from safetrain._nnx import differences, refs, streams
from safetrain._nnx.stacking import NnxNaming
from safetrain.errors import InvalidArgumentError


class Repeat(nnx.Module):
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
        state = refs.closed(stack_trees([refs.opened(nnx.state(each)) for each in blocks]))
        self.block = nnx.merge(nnx.graphdef(blocks[0]), NnxNaming(axis_name).add_axis(state))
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
        method = getattr(method, "__func__", method)
        if "rngs" in kwargs and not _takes_rngs(_bound(self.block, method)):
            del kwargs["rngs"]
        graph, state = nnx.split(self.block)
        naming, given = NnxNaming(self.axis_name), streams.find((args, kwargs))
        layer = _Layer(
            graph, method, differences.still_different(self.block, self._differences), given
        )
        result, changes, stream_state = run_layers(
            layer,
            (
                naming.remove_axis(refs.as_plain(state)),
                np.arange(self.n, dtype=np.int32) if layer.varies else None,
            ),
            *streams.take_out((args, kwargs), given),
            n=self.n,
            remat=self.remat,
            reverse=reverse,
            return_layers=self.return_layers,
            shared=refs.as_plain(nnx.state(given)) if given else None,
        )
        if changes:
            refs.update(self.block, naming.add_axis(changes))
        if layer.drew:  # Otherwise the streams may be an enclosing trace's, and read-only here.
            refs.update(given, stream_state)
        return streams.put_back(result, given)


class _Layer:
    """One call of the block, as a pure function for `run_layers`."""

    def __init__(
        self,
        graph: nnx.GraphDef[Any],
        method: Any,
        varies: list[differences.Difference],
        given: list[nnx.RngStream],
    ) -> None:
        self._graph, self._method, self.varies = graph, method, varies
        self._streams_graph = nnx.graphdef(given) if given else None
        self.drew = False

    def __call__(self, stacked: Any, stream_state: Any, args: Any, kwargs: Any) -> Any:
        state, index = stacked
        apply = functools.partial(self._apply, state, stream_state, (args, kwargs))
        if not self.varies:
            return apply(0)
        versions = [functools.partial(apply, i) for i in range(len(self.varies[0].values))]
        return differences.run_layer(index, versions, [each.place for each in self.varies])

    def _apply(self, state: Any, stream_state: Any, arguments: Any, version: int) -> Any:
        block = nnx.merge(self._graph, state, copy=True)
        differences.set_attributes(block, self.varies, version)
        own = []
        if self._streams_graph is not None:
            own = nnx.merge(self._streams_graph, stream_state, copy=True)
        args, kwargs = streams.put_back(arguments, own)
        result = _bound(block, self._method)(*args, **kwargs)
        if own and _changes(stream_state, own):
            self.drew, stream_state = True, nnx.state(own)
        return streams.take_out(result, own), _changes(state, block), stream_state


def _changes(before: Any, node: Any) -> Any:
    """The variables of `node` that no longer hold the arrays in the state `before`."""
    old = {path: [*map(id, jax.tree.leaves(v))] for path, v in nnx.to_flat_state(before)}
    now = nnx.to_flat_state(nnx.state(node))
    return nnx.from_flat_state(
        [(path, v) for path, v in now if [*map(id, jax.tree.leaves(v))] != old.get(path)]
    )


def _bound(block: nnx.Module, method: Any) -> Callable[..., Any]:
    return getattr(block, method) if isinstance(method, str) else functools.partial(method, block)


def _takes_rngs(fn: Callable[..., Any]) -> bool:
    """`nnx.Sequential` passes `rngs` only to the layers that ask for it."""
    parameters = inspect.signature(fn).parameters.values()
    return any(p.name == "rngs" or p.kind is p.VAR_KEYWORD for p in parameters)
