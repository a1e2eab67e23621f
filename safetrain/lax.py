"""`jax.lax`'s control flow, compiled once even when its functions are new on every call.

Under a transformation these are `jax.lax`'s own. Every other name is `jax.lax`'s too.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from safetrain._compile.eager import eagerly
from safetrain._compile.report.recompiles import Recompiles
from safetrain._jax.intercept import untransformed
from safetrain._whose import users_line

__all__ = ["cond", "fori_loop", "map", "scan", "switch", "while_loop"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _compiled_once(upstream: Callable[_P, _T], arguments: str, result: str) -> Callable[_P, _T]:
    """Our `upstream`. `arguments` and `result` are its docstring's example."""

    @functools.wraps(upstream)
    def control_flow(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not untransformed():
            return upstream(*args, **kwargs)
        with eagerly() as run:
            result = upstream(*args, **kwargs)
        if run.compiled:
            at_line = by_line[users_line()]
            at_line.note_compile(at_line.describe(upstream, args, kwargs))
        return result

    name = upstream.__name__
    by_line = collections.defaultdict[str, Recompiles](lambda: Recompiles(f"lax.{name}"))
    control_flow.__module__ = __name__
    control_flow.__doc__ = f"""`jax.lax.{name}`, compiled once even when its functions are new.

    It takes the same arguments: see `help(jax.lax.{name})`.

    Examples:
        >>> import jax, numpy as np, safetrain
        >>> result = safetrain.lax.{name}({arguments})
        >>> jax.tree.map(lambda x: x.tolist(), result)
        {result}
    """
    return control_flow


cond = _compiled_once(jax.lax.cond, "True, lambda x: x + 1, lambda x: x - 1, 5", "6")
switch = _compiled_once(jax.lax.switch, "1, [lambda x: x, lambda x: -x], 5", "-5")
scan = _compiled_once(jax.lax.scan, "lambda c, x: (c + x, c), 0, np.arange(3)", "(3, [0, 0, 1])")
while_loop = _compiled_once(jax.lax.while_loop, "lambda x: x < 9, lambda x: 2 * x, 1", "16")
fori_loop = _compiled_once(jax.lax.fori_loop, "0, 4, lambda i, total: total + i, 0", "6")
map = _compiled_once(jax.lax.map, "lambda x: x * x, np.arange(3)", "[0, 1, 4]")


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(jax.lax, name)
