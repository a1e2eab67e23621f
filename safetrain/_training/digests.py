"""Checksums that are equal in every process, to tell one run's parts from another's."""

import enum
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from safetrain._jax.jaxprs import JAXPR_TYPES, AnyJaxpr, open_jaxpr
from safetrain._training.placement import host_view
from safetrain._training.rows import Rows

_BLOCK_BYTES = 1 << 23
_MOST_BLOCKS = 128
"""Of an array with more, so over 1 GiB, this many are read, evenly spread."""


def of_array(array: Any, running: int = 0) -> int:
    """The CRC-32 of the bytes of `array`, in row-major order."""
    raw = np.ascontiguousarray(host_view(array)).reshape(-1).view(np.uint8)
    return zlib.crc32(raw.data, running)


def of_data(arrays: Sequence[Any]) -> int:
    """Of the shapes and values of `arrays`, as JAX would see them."""
    running = 0
    for array in arrays:
        array = array if isinstance(array, np.ndarray) else host_view(array)
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        running = zlib.crc32(f"{dtype}{array.shape}".encode(), running)
        length, rows = len(array), Rows(array, None)
        step = max(1, _BLOCK_BYTES // max(array.nbytes // length, 1))
        for start in range(0, length, step * -(-length // (step * _MOST_BLOCKS))):
            block = np.empty((min(step, length - start), *array.shape[1:]), dtype)
            rows.read(start, block)
            running = of_array(block, running)
    return running


def of_jaxprs(*jaxprs: AnyJaxpr) -> int:
    """Of what they compute, with the values that they captured."""
    running = 0
    for jaxpr in jaxprs:
        for part in _parts(jaxpr):
            running = zlib.crc32(repr(part).encode(), running)
    return running


def _parts(jaxpr: AnyJaxpr) -> Iterator[Any]:
    body, consts = open_jaxpr(jaxpr)
    numbers = {var: i for i, var in enumerate((*body.constvars, *body.invars))}

    def uses(atoms: Sequence[Any]) -> list[Any]:
        return [(of_array(x.val),) if type(x) is Literal else numbers[x] for x in atoms]

    yield list(map(of_array, consts))
    for eqn in body.eqns:
        if eqn.outvars:  # A print changes no result.
            yield eqn.primitive.name, uses(eqn.invars)
            for name in sorted(eqn.params.keys() - {"name"}):
                yield from _parameter(eqn.params[name])
            for var in eqn.outvars:
                numbers[var] = len(numbers)
    yield uses(body.outvars)


def _parameter(value: Any) -> Iterator[Any]:
    """Functions, devices and shardings are left out: they do not last beyond the process."""
    if isinstance(value, JAXPR_TYPES):
        yield from _parts(value)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _parameter(item)
    elif isinstance(value, int | float | str | np.generic | np.dtype | enum.Enum):
        yield value
