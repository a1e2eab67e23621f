"""`jax.lax`'s control flow, compiled once even when its functions are new on every call.

Under a transformation these are `jax.lax`'s own. Every other name is `jax.lax`'s too.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from safetrain._compile.eager import run_eagerly
from safetrain._jax.intercept import untransformed

__all__ = ["cond", "fori_loop", "map", "scan", "switch", "while_loop"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _compiled_once(upstream: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(upstream)
    def control_flow(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if untransformed():
            return run_eagerly(upstream, *args, **kwargs)
        return upstream(*args, **kwargs)

    control_flow.__module__ = __name__
    return control_flow


cond = _compiled_once(jax.lax.cond)
switch = _compiled_once(jax.lax.switch)
scan = _compiled_once(jax.lax.scan)
while_loop = _compiled_once(jax.lax.while_loop)
fori_loop = _compiled_once(jax.lax.fori_loop)
map = _compiled_once(jax.lax.map)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(jax.lax, name)
