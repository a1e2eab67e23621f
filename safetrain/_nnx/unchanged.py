"""Spare a program from copying the Variables that it does not change.

In graph mode, upstream's `jit` returns every array of every module, so a forward call copies the
whole model. Ours returns a marker for each array that is unchanged, and the Variable keeps what it
had. Where a program could tell that from a copy, `settle` makes the copy after all.
"""

import dataclasses
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from safetrain._nnx.internals import get_value, set_value

_is_committed = operator.attrgetter("committed")
_ALONE = 2  # References to an array that only its Variable holds: that one, and `map`'s.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Marker:
    """Stands for the leaf of the arguments that has this position."""

    position: int


def _is_marker(node: object) -> bool:
    return type(node) is _Marker


def _is_module(node: object) -> bool:
    return isinstance(node, nnx.NodeStates)


def leave_out(pure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Flax's `(args, kwargs, result)` from `pure`, without the arrays that it was given."""
    # Listed first, since the function may change a Variable's dict or list in place.
    positions = {id(leaf): i for i, leaf in enumerate(jax.tree.leaves((args, kwargs)))}
    before = jax.tree.leaves(list(filter(_is_module, jax.tree.leaves((args, kwargs), _is_module))))
    outputs = pure(*args, **kwargs)
    after, tree = jax.tree.flatten(outputs[:2])
    if len(before) != len(after):
        return outputs
    pairs = zip(before, after, strict=True)
    kept = [_Marker(positions[id(old)]) if new is old else new for old, new in pairs]
    return *tree.unflatten(kept), outputs[2]


def put_back(leaves: Sequence[Any], outputs: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[int]]:
    """The inverse of `leave_out`, given the leaves of the arguments, and which of those it took."""
    taken = []

    def restore(node: Any) -> Any:
        if not _is_marker(node):
            return node
        taken.append(node.position)
        leaf = leaves[node.position]
        if isinstance(leaf, jax.Array):
            return leaf
        return jnp.asarray(leaf.copy() if isinstance(leaf, np.ndarray) else leaf)

    return (*jax.tree.map(restore, outputs[:2], is_leaf=_is_marker), outputs[2]), taken


def settle(variables: Sequence[nnx.Variable[Any]], output: jax.Array | None) -> None:
    """Give a Variable whose array was left out its copy, where that makes a difference.

    It does if something else holds the array, such as a clone, which a later step that donates the
    model would delete. And an uncommitted array moves to the devices on which the call ran, or
    each call would send it there again. The caller itself must no longer hold the arrays.
    """
    counts = list(map(sys.getrefcount, map(get_value, variables)))
    must_move = output is not None and output.committed
    must_move = must_move and not all(map(_is_committed, map(get_value, variables)))
    if not must_move and max(counts, default=0) <= _ALONE:
        return
    for variable, count in zip(variables, counts, strict=True):
        array = get_value(variable)
        place = _replicated(output) if must_move and not array.committed else None
        if place is not None or count > _ALONE:
            with jax.transfer_guard("allow"):
                set_value(variable, jax.device_put(array, place, may_alias=False))


def _replicated(array: Any) -> jax.sharding.Sharding | jax.Device | None:
    sharding = array.sharding
    if isinstance(sharding, jax.NamedSharding):
        return jax.NamedSharding(sharding.mesh, jax.P())
    return next(iter(sharding.device_set)) if len(sharding.device_set) == 1 else None
