"""Turn the arrays that a function captured into arguments of a shared program."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from safetrain._compile.keys import is_readable
from safetrain._jax.jaxprs import with_weak_type
from safetrain._jax.settings import is_embedded

_SMALL_BYTES = 1 << 16


def as_constants(captured: Sequence[Any]) -> list[Any]:
    """Arguments that behave as `jax.jit`'s constants do.

    What JAX would write into the program is fixed in value and tied to no device, so we pass a copy
    that is. What JAX would pass as it is, so do we.
    """
    return [
        _free_copy(array) if not isinstance(array, jax.Array) or is_embedded(array) else array
        for array in captured
    ]


def readable_constants(captured: Sequence[Any]) -> dict[int, Any]:
    """By their places, the small arrays around whose values `jax.jit` would simplify."""

    def is_constant(array: Any) -> bool:
        if not is_readable(array) or array.nbytes > _SMALL_BYTES or not is_embedded(array):
            return False
        aval = jax.typeof(array)
        is_plain = aval.sharding.mesh.empty and aval.memory_space == jax.memory.Space.Device
        return is_plain and isinstance(aval.dtype, np.dtype) and aval.dtype != jax.dtypes.float0

    return {i: array for i, array in enumerate(captured) if is_constant(array)}


def without_copies(
    captured: Sequence[Any], leaves: Sequence[Any], donated: Sequence[bool]
) -> list[Any]:
    """The arrays themselves, except those that a call with these `leaves` could not be given.

    For functions that promise to hold no second copy of a model. If another step donates one of the
    arrays, the next call fails, rather than going on with the old values.
    """
    donated_ids = {id(leaf) for leaf, flag in zip(leaves, donated, strict=True) if flag}
    devices = next(filter(None, map(_committed_devices, leaves)), None)

    def must_copy(array: Any) -> bool:
        is_elsewhere = devices and _committed_devices(array) not in (None, devices)
        return not isinstance(array, jax.Array) or bool(is_elsewhere) or id(array) in donated_ids

    return [_free_copy(array) if must_copy(array) else array for array in captured]


def without_devices(captured: Sequence[Any]) -> list[Any]:
    """The arrays themselves, except those that would tie an un-jitted loop to a device."""
    return [
        _free_copy(array) if _committed_devices(array) and is_embedded(array) else array
        for array in captured
    ]


def _committed_devices(array: Any) -> set[Any] | None:
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return array.sharding.device_set if is_concrete and array.committed else None


def _free_copy(array: Any) -> Any:
    """A copy on the device that follows the other arguments to whichever devices they are on."""
    if not is_readable(array) or array.dtype == jax.dtypes.float0:
        return array
    aval = jax.typeof(array)
    # These transfers are the program's constants, which a transfer guard does not count.
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        if isinstance(array, jax.Array):
            # Host memory, and a sharding over explicit axes, are part of the type that was traced.
            is_typed = any(aval.sharding.spec) or aval.memory_space != jax.memory.Space.Device
            if is_typed or not array.committed:
                return jax.device_put(array, may_alias=False)
            if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
                data = _free_copy(jax.random.key_data(array))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        copy = jax.device_put(np.array(array, aval.dtype))
        return with_weak_type(copy) if aval.weak_type else copy
