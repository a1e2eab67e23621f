"""Small checks and helpers for arrays and pytrees, which several packages need."""

import contextlib
import functools
import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from safetrain._types import Function, PyTree
from safetrain.errors import InvalidArgumentError

T = TypeVar("T")


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidArgumentError(f"{name} must be an integer, {least} or more, but is {value!r}.")


def is_array(value: object) -> TypeGuard[jax.Array | np.ndarray | np.generic]:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_inexact(value: object) -> bool:
    """Whether an array or a Python number is real or complex floating point."""
    return jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.inexact)


def committed_sharding(leaf: object) -> jax.sharding.Sharding | None:
    """None for a leaf that JAX is free to move: an uncommitted array, or one on the host."""
    return leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None


def are_identical(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def find_nodes(kind: type[T], tree: PyTree) -> list[T]:
    """The outermost nodes of `tree` that are instances of `kind`."""
    leaves = jax.tree.leaves(tree, lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def map_nodes(kind: type, fn: Function, tree: PyTree) -> PyTree:
    """`tree`, with `fn` applied to its outermost nodes that are instances of `kind`."""
    leaves, structure = jax.tree.flatten(tree, lambda node: isinstance(node, kind))
    return structure.unflatten([fn(leaf) if isinstance(leaf, kind) else leaf for leaf in leaves])


def bind_method(module: object, method: str | Function) -> Function:
    """The `method` of `module`, given as a name, a function, or a method of another instance."""
    if isinstance(method, str):
        return getattr(module, method)
    return functools.partial(getattr(method, "__func__", method), module)


def refuse_masked(value: object, name: str) -> None:
    """NumPy drops a mask on the way to the device, and leaves the values under it."""
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidArgumentError(
            f"{name} is a NumPy masked array, and JAX has no masks. Pass array.filled(value), "
            "and if you need the mask, np.ma.getmaskarray(array) as an array of its own."
        )


def to_numpy(value: ArrayLike) -> np.ndarray:
    """`np.asarray` for a caller's array. A JAX array would keep what NumPy fetched from it."""
    if isinstance(value, jax.Array):
        if len(value.devices()) == 1:
            # Another array over the same buffer, which takes no memory on the device.
            value = jax.make_array_from_single_device_arrays(value.shape, value.sharding, [value])
        else:
            value = jax.device_put(value, may_alias=False)  # `copy` would compile for each shape.
    return np.asarray(value)


def is_loader(data: object) -> bool:
    """Whether `data` yields batches, rather than being an array or a pytree of them."""
    is_leaf = jax.tree_util.all_leaves([data]) and not hasattr(data, "__array__")
    iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    return is_leaf and iterable and not isinstance(data, str | bytes)


def count_examples(tree: PyTree, name: str) -> int:
    """The leading dimension that all arrays in `tree` share."""
    sizes = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        where = name + jax.tree_util.keystr(path)
        refuse_masked(leaf, where)
        if not getattr(leaf, "shape", None):
            raise InvalidArgumentError(
                f"{where} is a {type(leaf).__name__} without a leading dimension. Every leaf must "
                "be an array with one row for each example; convert lists with np.asarray."
            )
        sizes[where] = leaf.shape[0]
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{where} has {size}" for where, size in sizes.items())
        raise InvalidArgumentError(
            f"The arrays in {name} have unequal leading dimensions: {listed}. Give each one row "
            "for each example."
        )
    if not any(sizes.values()):
        raise empty_error(name)
    return int(next(iter(sizes.values())))


def empty_error(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is empty. Pass at least one example.")


def difference(expected: Mapping[str, object], given: Mapping[str, object]) -> str | None:
    """The first way in which two tables of leaf types differ, in words."""
    for path in {**expected, **given}:
        if path not in given:
            return f"{path} is missing"
        if path not in expected:
            return f"{path} is unexpected"
        if given[path] != expected[path]:
            return f"{path} is {given[path]} instead of {expected[path]}"
    return None


def type_name(array: Any) -> str:
    """Such as `float32[3, 4]`, for anything with a shape and dtype. The dtype is JAX's."""
    return f"{jax.dtypes.canonicalize_dtype(array.dtype, True)}{list(array.shape)}"


@contextlib.contextmanager
def progress_bar(label: str, total: int | None, show: bool | None) -> Iterator[Callable[..., None]]:
    """Yields `advance(count, note)`. By default the bar shows only on a terminal."""
    if not (sys.stderr is not None and sys.stderr.isatty() if show is None else show):
        yield lambda count, note=None: None
        return
    from rich import console, progress

    columns = (
        *progress.Progress.get_default_columns(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    screen = console.Console(stderr=True)
    redirect = sys.stdout.isatty()
    with progress.Progress(*columns, console=screen, redirect_stdout=redirect) as bar:
        task = bar.add_task(label, total=total, note="")

        def advance(count: int, note: str | None = None) -> None:
            bar.advance(task, count)
            if note is not None:
                bar.update(task, note=note)

        yield advance
