"""What Linen's and NNX's `Repeat` share: their methods, and the loop over stacked layers."""

from collections.abc import Callable

import jax
import numpy as np

from safetrain._compile.dispatch import run_traced
from safetrain._jax.convolution import with_loop_convolutions
from safetrain._jax.settings import jit_is_disabled
from safetrain._jax.traces import current_trace, freed_on_error, is_staging
from safetrain._support import check_count, is_array
from safetrain._types import Args, Function, Kwargs, PyTree
from safetrain.errors import InvalidArgumentError

Layer = Callable[[PyTree, PyTree, Args, Kwargs], tuple[PyTree, PyTree, PyTree]]
"""`(its variables, shared state, args, kwargs) -> (result, changed variables, shared state)`."""

_CarryKeys = int | tuple[int, ...] | dict[str, str]
"""The carry, with the position or keyword of each argument in place of that argument."""


class RepeatBase:
    """The methods of a `Repeat`, for a subclass that implements `_run` with `run_layers`."""

    n: int
    remat: bool | Callable[..., bool]
    return_layers: bool

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        return self._run("__call__", False, args, kwargs)

    def in_order(self, method: str | Function, /, *args: object, **kwargs: object) -> PyTree:
        """Run the block's `method`, a name or a function, from the first layer to the last."""
        return self._run(method, False, args, kwargs)

    def in_reverse(self, method: str | Function, /, *args: object, **kwargs: object) -> PyTree:
        """Run the block's `method`, a name or a function, from the last layer to the first."""
        return self._run(method, True, args, kwargs)

    def inverse(self, *args: object, **kwargs: object) -> PyTree:
        """Short for `in_reverse("inverse", ...)`."""
        return self._run("inverse", True, args, kwargs)

    def _run(self, method: str | Function, reverse: bool, args: Args, kwargs: Kwargs) -> PyTree:
        raise NotImplementedError


class _WiderCarry(Exception):
    """The block returns several of its arguments. The exception holds their `_CarryKeys`."""


def check_options(n: object, remat: object) -> None:
    check_count("n", n)
    if not isinstance(remat, bool) and not callable(remat):
        raise InvalidArgumentError(
            f"remat is {remat!r}. Pass True, False or one of jax.checkpoint_policies."
        )


def run_layers(
    options: RepeatBase,
    layer: Layer,
    stacked: PyTree,
    arguments: tuple[Args, Kwargs],
    reverse: bool,
    shared: PyTree = None,
) -> tuple[PyTree, PyTree, PyTree]:
    """Apply `layer` to each slice of `stacked`, passing `shared` from each layer to the next.

    Returns the result, the stacked changes, and the last `shared`.
    """
    n, remat, return_layers = options.n, options.remat, options.return_layers
    for path, leaf in jax.tree.leaves_with_path(stacked):
        if np.shape(leaf)[:1] != (n,):
            raise InvalidArgumentError(
                f"Repeat has n={n}, but its variable {jax.tree_util.keystr(path[1:])} has shape "
                f"{np.shape(leaf)}. Use variables made for this n; see stack_layers."
            )
    # Arrays are traced and the rest stays Python, so that `train=True` can be branched on.
    leaves, tree = jax.tree.flatten(arguments)
    fixed = [None if is_array(leaf) else leaf for leaf in leaves]

    def loop(stacked: PyTree, shared: PyTree, arrays: list[jax.Array | None]) -> PyTree:
        args, kwargs = tree.unflatten(
            [value if array is None else array for array, value in zip(arrays, fixed, strict=True)]
        )
        inputs, freeing = {**dict(enumerate(args)), **kwargs}, freed_on_error(current_trace())

        def scan(keys: _CarryKeys) -> PyTree:
            def body(state: tuple[PyTree, PyTree], variables: PyTree) -> tuple[PyTree, PyTree]:
                carry, shared = state
                given = {**inputs, **_by_key(carry, keys)}
                positional = tuple(given.pop(i) for i in range(len(args)))
                result, changes, shared = layer(variables, shared, positional, given)
                _check_carry(carry, result, inputs if keys == 0 else {})
                return (result, shared), (changes, result if return_layers else None)

            if remat:
                policy = None if remat is True else remat
                body = jax.checkpoint(freeing(body), prevent_cse=False, policy=policy)
            first = jax.tree.map(inputs.get, keys)
            return jax.lax.scan(freeing(body), (first, shared), stacked, length=n, reverse=reverse)

        try:
            return scan(0)  # The carry is the first argument, unless the block returns more.
        except _WiderCarry as wider:
            (keys,) = wider.args
        return scan(keys)

    def repeat(*args: PyTree) -> PyTree:
        return with_loop_convolutions(loop, *args)

    arrays = [leaf if is_array(leaf) else None for leaf in leaves]
    if is_staging() or jit_is_disabled():
        (result, shared), (changes, layers) = repeat(stacked, shared, arrays)
    else:
        (result, shared), (changes, layers) = run_traced(repeat, stacked, shared, arrays)
    return (result, layers) if return_layers else result, changes, shared


def _by_key(carry: PyTree, keys: _CarryKeys) -> dict[int | str, PyTree]:
    """The arguments that make up `carry`, by their position or keyword."""
    if keys == 0:
        return {} if carry is None else {0: carry}
    return dict(carry if isinstance(keys, dict) else enumerate(carry))


def _check_carry(carry: PyTree, result: PyTree, inputs: dict[int | str, object]) -> None:
    """Raises `_WiderCarry` if `result` fills several of `inputs`, in place of `carry` alone."""
    before, after = jax.tree.structure(carry), jax.tree.structure(result)
    if before != after:
        # As in a Sequential, a tuple fills the next layer's arguments and a dict its keywords.
        if type(result) is tuple and len(result) - 1 in inputs:
            raise _WiderCarry(tuple(range(len(result))))
        if type(result) is dict and 0 not in inputs and result.keys() <= inputs.keys():
            raise _WiderCarry({name: name for name in result})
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
