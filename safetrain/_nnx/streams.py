"""Random streams that are passed to a call, and that every layer draws from in turn."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Marker:
    index: int


def take_out(tree: Any, streams: list[nnx.RngStream]) -> Any:
    """`tree` with a marker in place of each of `streams`."""
    numbers = {id(stream): i for i, stream in enumerate(streams)}
    if not streams:
        return tree
    return _map(nnx.RngStream, lambda x: _Marker(numbers[id(x)]) if id(x) in numbers else x, tree)


def put_back(tree: Any, streams: list[nnx.RngStream]) -> Any:
    """The inverse of `take_out`."""
    return _map(_Marker, lambda marker: streams[marker.index], tree) if streams else tree


def find(tree: Any) -> list[nnx.RngStream]:
    """The streams in `tree`, such as those of an `nnx.Rngs`, each once."""
    leaves = jax.tree.leaves(tree, lambda node: isinstance(node, nnx.RngStream))
    return list({id(x): x for x in leaves if isinstance(x, nnx.RngStream)}.values())


def _map(kind: type, fn: Callable[[Any], Any], tree: Any) -> Any:
    def is_kind(node: Any) -> bool:
        return isinstance(node, kind)

    return jax.tree.map(lambda node: fn(node) if is_kind(node) else node, tree, is_leaf=is_kind)
