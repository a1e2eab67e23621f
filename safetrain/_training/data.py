"""Decide what kind of data `fit` was given."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import jax
from jax.extend.core import Var

from safetrain._support import is_loader
from safetrain._training.arrays import ArrayData
from safetrain._training.loader import LoaderData
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError

Data = ArrayData | LoaderData


def open_data(
    data: PyTree,
    name: str,
    batch_size: int | None,
    accumulate: int = 1,
    seed: int | None = None,
    drop_last: bool = False,
) -> Data:
    """A list is a list of batches, unless it is a list of arrays and `batch_size` is given."""
    is_columns = batch_size is not None and _is_list_of_arrays(data)
    if not is_loader(data) and (is_columns or not isinstance(data, list)):
        return ArrayData(data, name, batch_size, accumulate, seed, drop_last)
    if drop_last:
        raise InvalidArgumentError(
            f"drop_last was given, but {name} is an iterable that makes its own batches. Have it "
            "leave out its short batch, or pass the data as a tuple or dict of arrays."
        )
    return LoaderData(data, name, accumulate)


@contextlib.contextmanager
def refusing_several_sets(validation_data: object, training: Data) -> Iterator[None]:
    """Name the likely cause of an error, if `validation_data` is a dict of sets."""
    try:
        yield
    except Exception as error:
        batch = training.first_batch()
        fields = batch if isinstance(batch, Mapping) else ()
        if not isinstance(validation_data, Mapping) or any(x in fields for x in validation_data):
            raise
        raise InvalidArgumentError(
            f"validation_data is a dict with the keys {list(validation_data)}, which the batches "
            "of data do not have. fit takes one validation set, and reads a dict as the fields of "
            "its batches. Pass one set in the form of data, and evaluate any other in a callback."
        ) from error


def refuse_ambiguous_list(data: PyTree, name: str, loss: Callable[[PyTree], object]) -> None:
    """Without `batch_size`, `[x, y]` could be two batches, or one batch's inputs and targets.

    It is a list of batches only if the other reading makes no sense: the lengths differ, or
    `loss` fails on it, or leaves most of it unread.
    """
    if not _is_list_of_arrays(data) or len({item.shape[:1] for item in data}) != 1:
        return
    types = [jax.ShapeDtypeStruct(item.shape, jax.typeof(item[:0]).dtype) for item in data]
    try:
        jaxpr = jax.make_jaxpr(loss)(types).jaxpr
    except Exception:
        return
    read = {x for eqn in jaxpr.eqns for x in eqn.invars if isinstance(x, Var)}
    if 2 * len(read.intersection(jaxpr.invars)) >= len(data):
        raise InvalidArgumentError(
            f"{name} is a list of {len(data)} arrays of equal length, and loss_fn could take them "
            "as whole arrays or as batches. For whole arrays pass a tuple, such as (x, y). For "
            "batches put each in a tuple or dict, such as [(first,), (second,)]."
        )


def _is_list_of_arrays(data: object) -> bool:
    return isinstance(data, list) and all(getattr(item, "shape", None) for item in data or [None])
