"""What takes the place of `jax.jit`, and of the implementations of four of JAX's primitives.

A primitive's implementation runs when it is applied to concrete values. Every un-jitted loop or
branch ends there, whichever function or transformation led to it. That includes the loop of a
`custom_linear_solve` and the body of a `checkpoint`, which JAX evaluates equation by equation.
"""

import contextvars
import os

import jax
from jax.extend import source_info_util
from jax.extend.core import Primitive

from safetrain._compile import eager
from safetrain._compile.cache import CACHE
from safetrain._compile.powers import POWERS
from safetrain._compile.report import lines
from safetrain._compile.report.recompiles import never_failing
from safetrain._install import escapes, state, worker_reports
from safetrain._install.jitted import jit
from safetrain._install.replacement import Replacement, replace
from safetrain._jax import disk
from safetrain._jax.checks import verify
from safetrain._jax.jaxprs import CONTROL_FLOW, INTEGER_POW, inner_jaxprs
from safetrain._jax.settings import jit_is_disabled
from safetrain._tracebacks import hiding_our_frames
from safetrain._types import Function
from safetrain._whose import PACKAGE

# JAX evaluates a program's equations one by one to find a NaN, which would lead back to us.
_is_running = contextvars.ContextVar("is_running_control_flow", default=False)
_SQUARES_AND_INVERSES = frozenset({2, -1, -2})


def replacements() -> list[Replacement]:
    verify()
    # Errors and profiles then give the user's line, and not that of a wrapper of ours.
    source_info_util.register_exclusion(PACKAGE)
    jax.monitoring.register_event_duration_secs_listener(_note_compile)
    jax.monitoring.register_event_listener(_note_disk_hit)
    lines.trace_listeners.append(worker_reports.send)
    if os.name == "posix":
        os.register_at_fork(after_in_child=_forget_the_parents_counts)
    impls = {primitive: _control_flow(primitive) for primitive in CONTROL_FLOW}
    impls[INTEGER_POW] = _integer_pow(INTEGER_POW.impl)
    eager.installed_impls.update(impls.values())
    return [
        replace(jax, "jit", lambda _: jit),
        *(Replacement(each, "impl", each.impl, ours) for each, ours in impls.items()),
    ]


def _control_flow(primitive: Primitive) -> Function:
    original = primitive.impl

    def impl(*args: jax.Array, **params: object) -> list[jax.Array]:
        if not state.is_installed or _is_running.get() or jit_is_disabled():
            return original(*args, **params)
        if state.strict:
            escapes.refuse_escapes_from(inner_jaxprs(params))
        token = _is_running.set(True)
        try:
            return eager.control_flow(primitive, args, params)
        finally:
            _is_running.reset(token)

    return hiding_our_frames(impl)


def _integer_pow(original: Function) -> Function:
    def impl(base: jax.Array, *, y: int) -> jax.Array:
        # Ordinary maths comes here too, so it is told apart first, and at the least cost.
        if y in _SQUARES_AND_INVERSES or (y, getattr(base, "shape", ())) in POWERS.left_to_jax:
            return original(base, y=y)
        if state.is_installed and type(y) is int and not jit_is_disabled():
            result = POWERS.compute(base, y)
            if result is not None:
                return result
        return original(base, y=y)

    return impl


def _note_compile(event: str, duration_secs: float, **details: str | int) -> None:
    """A listener for `jax.monitoring`, which sees what JAX compiles outside the cache too."""
    if not state.is_installed or event != disk.AFTER_COMPILE:
        return
    state.compiles += 1
    with never_failing():
        name = str(details.get("fun_name", ""))
        lines.note_compile_by_jax(name.removeprefix("jit(").removesuffix(")"))
        worker_reports.send()


def _note_disk_hit(event: str, **details: str | int) -> None:
    state.read_from_disk += state.is_installed and event == disk.AFTER_HIT


def _forget_the_parents_counts() -> None:
    """The report adds up the processes, and would count these twice."""
    if state.report_folder is not None:
        state.compiles = state.read_from_disk = 0
        CACHE.saved.clear()
        lines.forget()
