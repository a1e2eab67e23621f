"""What takes the place of `jax.jit`, of `jax.lax`'s control flow and of differentiation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import source_info_util

from safetrain._compile import recompiles
from safetrain._compile.eager import run_eagerly, run_eagerly_and_tell
from safetrain._install import report
from safetrain._install.jitted import jit
from safetrain._install.replacement import Function, Replacement, replace
from safetrain._install.tracebacks import PACKAGE, hiding_our_frames
from safetrain._jax.checks import verify
from safetrain._jax.intercept import untransformed
from safetrain._jax.jaxprs import INTEGER_POW

_CONTROL_FLOW = {  # Each with the names of the programs that it runs.
    "cond": ("cond",),
    "switch": ("cond",),
    "scan": ("scan",),
    "map": ("scan",),
    "while_loop": ("while",),
    "fori_loop": ("scan", "while"),
}
_DERIVATIVES = "grad", "value_and_grad", "jacfwd", "jacrev", "jacobian", "hessian"


def replacements() -> list[Replacement]:
    verify()
    # Errors and profiles then give the user's line, and not that of a wrapper of ours.
    source_info_util.register_exclusion(PACKAGE)
    jax.monitoring.register_event_duration_secs_listener(report.on_event)
    return [
        replace(jax, "jit", lambda _: jit),
        *(replace(jax.lax, name, _control_flow) for name in _CONTROL_FLOW),
        *(replace(jax, name, _derivative) for name in _DERIVATIVES),
        replace(jax, "jvp", _compiled_once),
        *(replace(jax, name, _linearization) for name in ("vjp", "linearize")),
    ]


def _compiled_once(fn: Function) -> Function:
    """`fn`, with the control flow that it runs un-jitted sent through the cache."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return run_eagerly(fn, *args, **kwargs) if untransformed() else fn(*args, **kwargs)

    return call


def _control_flow(original: Function) -> Function:
    noters = list(map(report.Noter, _CONTROL_FLOW[original.__name__]))

    def call(*args: Any, **kwargs: Any) -> Any:
        if not untransformed():
            return original(*args, **kwargs)
        made = recompiles.count.programs
        result = run_eagerly(original, *args, **kwargs)
        for noter in noters if recompiles.count.programs != made else ():
            noter.note(original, args, kwargs)
        return result

    return call


def _derivative(original: Function) -> Function:
    def transform(*args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        ours = functools.update_wrapper(hiding_our_frames(_compiled_once(made)), made)
        vars(ours).update(vars(made))  # Its `__wrapped__` is the user's function.
        return ours

    return transform


def _linearization(original: Function) -> Function:
    """The second result runs the other half of the control flow. Without any, it stays JAX's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not untransformed():
            return original(*args, **kwargs)
        results, handled = run_eagerly_and_tell(lambda: original(*args, **kwargs))
        if handled <= {INTEGER_POW}:
            return results
        return results[0], Linear(results[1]), *results[2:]

    return call


@jax.tree_util.register_pytree_node_class
class Linear:
    """The function that `vjp` or `linearize` returned, with its attributes and its leaves."""

    def __init__(self, linear: Callable[..., Any]) -> None:
        vars(self)["_linear"] = linear

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _compiled_once(self._linear)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_linear"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._linear, name, value)

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self._linear,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any]) -> "Linear":
        return cls(*children)
