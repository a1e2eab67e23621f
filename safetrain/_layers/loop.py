"""The loop over stacked layers that Linen's and NNX's `Repeat` share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from safetrain._compile.dispatch import run_traced
from safetrain._jax.convolution import with_loop_convolutions
from safetrain._jax.settings import jit_is_disabled
from safetrain._jax.traces import is_staging
from safetrain._support import check_count, is_array
from safetrain.errors import InvalidArgumentError

Layer = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], tuple[Any, Any, Any]]
"""`(its variables, shared state, args, kwargs) -> (result, changed variables, shared state)`."""


class _Spread(Exception):
    """The block returns several of its arguments, which all belong to the carry."""


def check_options(n: Any, remat: Any) -> None:
    check_count("n", n)
    if not isinstance(remat, bool) and not callable(remat):
        raise InvalidArgumentError(
            f"remat is {remat!r}. Pass True, False or one of jax.checkpoint_policies."
        )


def run_layers(
    layer: Layer,
    stacked: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    n: int,
    remat: Any,
    reverse: bool,
    return_layers: bool,
    shared: Any = None,
) -> tuple[Any, Any, Any]:
    """Apply `layer` to each slice of `stacked`, passing `shared` from each layer to the next.

    Returns the result, the stacked changes, and the last `shared`.
    """
    for path, leaf in jax.tree.leaves_with_path(stacked):
        if np.shape(leaf)[:1] != (n,):
            raise InvalidArgumentError(
                f"Repeat has n={n}, but its variable {jax.tree_util.keystr(path[1:])} has shape "
                f"{np.shape(leaf)}. Use variables made for this n; see stack_layers."
            )
    # Arrays are traced and the rest stays Python, so that `train=True` can be branched on.
    leaves, tree = jax.tree.flatten((args, kwargs))
    fixed = [None if is_array(leaf) else leaf for leaf in leaves]

    def loop(stacked: Any, shared: Any, arrays: list[Any]) -> Any:
        args, kwargs = tree.unflatten(
            [b if a is None else a for a, b in zip(arrays, fixed, strict=True)]
        )
        inputs = {**dict(enumerate(args)), **kwargs}

        def scan(carried: Any) -> Any:
            def body(state: Any, variables: Any) -> Any:
                carry, shared = state
                given = {**inputs, **_by_place(carry, carried)}
                positional = tuple(given.pop(i) for i in range(len(args)))
                result, changes, shared = layer(variables, shared, positional, given)
                _check_carry(carry, result, inputs if carried == 0 else {})
                return (result, shared), (changes, result if return_layers else None)

            if remat:
                policy = None if remat is True else remat
                body = jax.checkpoint(body, prevent_cse=False, policy=policy)
            first = inputs.get(0) if carried == 0 else jax.tree.map(inputs.get, carried)
            return jax.lax.scan(body, (first, shared), stacked, length=n, reverse=reverse)

        try:
            return scan(0)
        except _Spread as spread:
            (places,) = spread.args
        return scan(places)

    def repeat(*args: Any) -> Any:
        return with_loop_convolutions(loop, *args)

    arrays = [leaf if is_array(leaf) else None for leaf in leaves]
    if is_staging() or jit_is_disabled():
        (result, shared), (changes, layers) = repeat(stacked, shared, arrays)
    else:
        (result, shared), (changes, layers) = run_traced(repeat, stacked, shared, arrays)
    return (result, layers) if return_layers else result, changes, shared


def _by_place(carry: Any, places: Any) -> dict[Any, Any]:
    if places == 0:
        return {} if carry is None else {0: carry}
    return dict(carry if isinstance(places, dict) else enumerate(carry))


def _check_carry(carry: Any, result: Any, inputs: dict[Any, Any]) -> None:
    before, after = jax.tree.structure(carry), jax.tree.structure(result)
    if before != after:
        # As in a Sequential, a tuple fills the next layer's arguments and a dict its keywords.
        if type(result) is tuple and len(result) - 1 in inputs:
            raise _Spread(tuple(range(len(result))))
        if type(result) is dict and 0 not in inputs and result.keys() <= inputs.keys():
            raise _Spread({name: name for name in result})
        raise InvalidArgumentError(
            f"Repeat's block must return what it carries, but took {before} and returned {after}. "
            "Return the same structure; for each layer's output, pass return_layers=True."
        )
    for (path, old), new in zip(
        jax.tree.leaves_with_path(carry), jax.tree.leaves(result), strict=True
    ):
        old, new = jax.typeof(old), jax.typeof(new)
        # A Python number takes on the dtype of what it meets.
        if old.shape != new.shape or (old.dtype != new.dtype and not old.weak_type):
            raise InvalidArgumentError(
                f"Repeat's block changed carry{jax.tree_util.keystr(path)} from {old.str_short()} "
                f"to {new.str_short()}. Every layer must keep each shape and dtype: start with "
                "the final type, or put a layer that converts it before the Repeat."
            )
