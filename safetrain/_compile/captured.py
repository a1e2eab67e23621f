"""Turn the arrays that a function captured into arguments of a shared program."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Primitive, Var

from safetrain._compile.fingerprint import captures_arrays
from safetrain._compile.keys import is_readable
from safetrain._jax import jaxprs, operands
from safetrain._jax.intercept import intercept
from safetrain._jax.settings import is_embedded
from safetrain._types import Kwargs

CapturedArray = jax.Array | np.ndarray

_SMALL_BYTES = 1 << 16


def with_captured_as_arguments(traced: jax.stages.Traced) -> tuple[Jaxpr, list[CapturedArray]]:
    """A jaxpr that takes the captured arrays before the call's arguments, and those arrays."""
    jaxpr, consts = jaxprs.consts_as_arguments(traced.jaxpr)
    jaxpr, of_bodies = _hoist_consts_of_bodies(jaxpr)
    jaxpr, of_inner_jits = _hoist_inner_consts(jaxpr)
    return jaxpr, [*of_inner_jits, *of_bodies, *consts, *jaxprs.captured_tracers(traced)]


def _hoist_consts_of_bodies(jaxpr: Jaxpr) -> tuple[Jaxpr, list[CapturedArray]]:
    """Make leading arguments of the arrays that the bodies of its loops and branches hold.

    JAX does that itself for a body that it traces, but not for what a backward rule closes over.
    """
    eqns, variables, values = list(jaxpr.eqns), list[Var](), list[CapturedArray]()
    for index, eqn in enumerate(eqns):
        bodies = jaxprs.inner_jaxprs(eqn.params) if eqn.primitive in jaxprs.CONTROL_FLOW else []
        if any(map(captures_arrays, bodies)) and operands.takes_operands(eqn):
            held = [var for body in bodies for var in jaxprs.open_jaxpr(body)[0].constvars]
            if len(set(held)) < len(held):  # Two branches are one jaxpr.
                continue
            extra = [Var(var.aval) for var in held]
            opened = [jaxprs.taking_consts(body, held) for body in bodies]
            params = jaxprs.with_inner_jaxprs(eqn.params, opened)
            eqns[index] = operands.with_operands(eqn.replace(params=params), extra)
            variables += extra
            values += [const for body in bodies for const in jaxprs.open_jaxpr(body)[1]]
    return (jaxprs.with_first_inputs(jaxpr, variables, eqns=eqns) if values else jaxpr), values


def _hoist_inner_consts(jaxpr: Jaxpr) -> tuple[Jaxpr, list[CapturedArray]]:
    """Inline the inner `jit`s that captured arrays, so that those become leading arguments."""
    if not any(_hides_arrays(eqn.primitive, eqn.params) for eqn in jaxpr.eqns):
        return jaxpr, []
    replay = jax.make_jaxpr(functools.partial(_evaluate_inlining, jaxpr))
    return jaxprs.consts_as_arguments(replay(*(var.aval for var in jaxpr.invars)))


def _hides_arrays(primitive: Primitive, params: Kwargs) -> bool:
    inner = jaxprs.inlinable_jaxpr(primitive, params)
    return inner is not None and (
        captures_arrays(inner) or any(_hides_arrays(e.primitive, e.params) for e in inner.eqns)
    )


def _evaluate_inlining(jaxpr: Jaxpr, *args: jax.Array) -> list[jax.Array]:
    def inline(primitive: Primitive, args: Sequence[jax.Array], params: Kwargs) -> object:
        if _hides_arrays(primitive, params):
            return _evaluate_inlining(params["jaxpr"], *args)
        return NotImplemented

    with intercept({jaxprs.JIT: inline}):
        return list(jax.core.eval_jaxpr(*jaxprs.open_jaxpr(jaxpr), *args))


def as_constants(captured: Sequence[CapturedArray]) -> list[CapturedArray]:
    """Arguments that behave as `jax.jit`'s constants do.

    What JAX would write into the program is fixed in value and tied to no device, so we pass a copy
    that is. What JAX would pass as it is, so do we.
    """
    return [
        _uncommitted_copy(array)
        if not isinstance(array, jax.Array) or is_embedded(array)
        else array
        for array in captured
    ]


def readable_constants(captured: Sequence[CapturedArray]) -> dict[int, CapturedArray]:
    """By their places, the small arrays around whose values `jax.jit` would simplify."""

    def is_constant(array: CapturedArray) -> bool:
        if not is_readable(array) or array.nbytes > _SMALL_BYTES or not is_embedded(array):
            return False
        aval = jax.typeof(array)
        is_plain = aval.sharding.mesh.empty and aval.memory_space == jax.memory.Space.Device
        return is_plain and isinstance(aval.dtype, np.dtype) and aval.dtype != jax.dtypes.float0

    return {i: array for i, array in enumerate(captured) if is_constant(array)}


def without_copies(
    captured: Sequence[CapturedArray], leaves: Sequence[object], donated: Sequence[bool]
) -> list[CapturedArray]:
    """The arrays themselves, except those that a call with these `leaves` could not be given.

    For functions that promise to hold no second copy of a model. If another step donates one of the
    arrays, the next call fails, rather than going on with the old values.
    """
    donated_ids = {id(leaf) for leaf, flag in zip(leaves, donated, strict=True) if flag}
    devices = next(filter(None, map(_committed_devices, leaves)), None)

    def must_copy(array: CapturedArray) -> bool:
        is_elsewhere = devices and _committed_devices(array) not in (None, devices)
        return not isinstance(array, jax.Array) or bool(is_elsewhere) or id(array) in donated_ids

    return [_uncommitted_copy(array) if must_copy(array) else array for array in captured]


def without_devices(captured: Sequence[CapturedArray]) -> list[CapturedArray]:
    """The arrays themselves, except those that would tie an un-jitted loop to a device."""
    return [
        _uncommitted_copy(array) if _committed_devices(array) and is_embedded(array) else array
        for array in captured
    ]


def _committed_devices(array: object) -> set[jax.Device] | None:
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.committed:
        return array.sharding.device_set
    return None


def _uncommitted_copy(array: CapturedArray) -> CapturedArray:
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
                data: Any = _uncommitted_copy(jax.random.key_data(array))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        copy = jax.device_put(np.array(array, aval.dtype))
        return jaxprs.with_weak_type(copy) if aval.weak_type else copy
