"""Run un-jitted code exactly as JAX would, minus the two things that compile on every call.

Those are control flow, whose bodies are new closures each time, and `x ** n` with a concrete `n`.
Each has a handler here. `install()` makes the handlers the primitives' own implementations, and
without it `eagerly` applies them to one block.
"""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import jax
from jax.extend.core import Primitive

from safetrain._compile import policies
from safetrain._compile.cache import CACHE
from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.function_state import FunctionState
from safetrain._compile.powers import POWERS
from safetrain._compile.table import Table
from safetrain._jax import jaxprs
from safetrain._jax.checks import verify
from safetrain._jax.intercept import intercept
from safetrain._jax.settings import jit_is_disabled
from safetrain._types import Function, Kwargs

T = TypeVar("T")

installed_impls = set[Function]()
"""The implementations that `install()` gives to the primitives."""

_by_bodies = CACHE.also_clear(Table[Dispatcher](256))


@dataclasses.dataclass
class EagerRun:
    """What the handlers did in one `eagerly` block.

    Attributes:
        handled: They may have run something in JAX's place, so the block was not needless.
        compiled: They had to compile a loop or a branch.
    """

    handled: bool = False
    compiled: bool = False


# JAX calls the handlers, so they cannot return anything to the block that encloses them.
_innermost = contextvars.ContextVar("eager_run", default=EagerRun())  # noqa: B039


@contextlib.contextmanager
def eagerly() -> Iterator[EagerRun]:
    """Run the block's control flow and powers through the cache."""
    verify()
    run = EagerRun(handled=jaxprs.INTEGER_POW.impl in installed_impls)
    token = _innermost.set(run)
    try:
        with contextlib.nullcontext() if run.handled or jit_is_disabled() else intercept(_HANDLERS):
            yield run
    finally:
        _innermost.reset(token)


def run_eagerly(fn: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    with eagerly():
        return fn(*args, **kwargs)


def control_flow(
    primitive: Primitive, args: Sequence[jax.Array], params: Kwargs
) -> list[jax.Array]:
    """Run a loop or a branch by a program that is shared, or that goes with the user's functions.

    While those functions live, JAX gives the same jaxprs for them, and those are the key. So the
    program holds copies of the jaxprs.
    """
    key = primitive, *params, *map(_weakly, params.values())
    dispatcher = _by_bodies.get(key)
    if dispatcher is None:
        dispatcher = Dispatcher(FunctionState(policies.CONTROL_FLOW))
        _by_bodies.put(key, dispatcher, jaxprs.inner_jaxprs(params))

    def bind(*args: jax.Array) -> list[jax.Array]:
        return primitive.bind(*args, **jaxprs.map_inner_jaxprs(jaxprs.replaced, params))

    def note_compile() -> None:
        _innermost.get().compiled = True

    bind.__name__ = bind.__qualname__ = primitive.name
    _innermost.get().handled = True
    return dispatcher.bind(bind, note_compile)(*args)


def _weakly(parameter: object) -> Hashable:
    """A parameter as part of a key, which does not keep a body or the branches alive."""
    if type(parameter) is tuple and parameter and type(parameter[0]) in jaxprs.JAXPR_TYPES:
        return tuple(map(weakref.ref, parameter))
    return weakref.ref(parameter) if type(parameter) in jaxprs.JAXPR_TYPES else parameter


def _remat(primitive: Primitive, args: Sequence[jax.Array], params: Kwargs) -> list[jax.Array]:
    """JAX evaluates a `checkpoint` body outside our interception, so we evaluate it here."""
    _innermost.get().handled = True
    with intercept(_HANDLERS):
        return jax.core.eval_jaxpr(*jaxprs.open_jaxpr(params["jaxpr"]), *args)


def _integer_pow(primitive: Primitive, args: Sequence[jax.Array], params: Kwargs) -> object:
    if (result := POWERS.compute(args[0], params["y"])) is None:
        return NotImplemented
    _innermost.get().handled = True
    return result


_HANDLERS = {
    **dict.fromkeys(jaxprs.CONTROL_FLOW, control_flow),
    jaxprs.INTEGER_POW: _integer_pow,
    jaxprs.REMAT: _remat,
}
