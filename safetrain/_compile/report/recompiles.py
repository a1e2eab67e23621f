"""Follow the traces and compiles of one function, and tell the user why they recur."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import jax
from jax.extend.core import Jaxpr

from safetrain._compile.numbers.literals import Pattern
from safetrain._compile.report import changes, lines
from safetrain._compile.report.descriptions import Description, Facts, facts_of
from safetrain._guard.wrapping import named_like
from safetrain._jax.settings import explains_cache_misses
from safetrain._types import Args, Function, Kwargs
from safetrain._whose import users_line, warn_at_users_line
from safetrain.errors import RecompileWarning

T = TypeVar("T")

# More than `pad_to_bucket` causes for lengths up to 131,072.
_TOO_MANY = 16
_SAME_VALUES = (
    "Its arguments have the same types and static values as in its last trace. So either their "
    "containers, their number, their keywords or the mesh differ, or that trace has been dropped."
)


def by_name(fn: Function, args: Args, kwargs: Kwargs) -> Kwargs:
    """The arguments of a call, by the names that `fn` has for them."""
    with contextlib.suppress(TypeError, ValueError):  # A builtin without a signature.
        return dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
    return {"args": args, **kwargs}


@contextlib.contextmanager
def never_failing() -> Iterator[None]:
    """A program must not stop because we could not describe it."""
    try:
        yield
    except Exception:
        logging.getLogger("safetrain").warning(
            "safetrain failed to describe a call.", exc_info=True
        )


class Recompiles(lines.Usage):
    """The traces and compiles of one function.

    Args:
        name: What a `RecompileWarning` calls the function. Without a name there is no warning.
        arguments: Takes a call's function, `args` and `kwargs` to what the user passed, by name.
            It is None for a function of ours, whose arguments would mean nothing to the user.
    """

    def __init__(
        self,
        name: str | None = None,
        arguments: Callable[[Function, Args, Kwargs], Mapping[str, object]] | None = by_name,
    ) -> None:
        self._name, self._arguments = name, arguments
        self._compiles = 0
        self._last_traced: Facts | None = None
        self._last_compiled: Facts = {}

    def describe(self, fn: Function, args: Args, kwargs: Kwargs) -> Description:
        with never_failing():
            statics = getattr(fn, "static_arguments", None)
            arguments = {} if self._arguments is None else self._arguments(fn, args, kwargs)
            return Description(facts_of(arguments, statics.named if statics else {}))
        return Description({})

    def tracing(self, call: Description, trace: Callable[[Function], T]) -> Callable[[Function], T]:
        """`trace`, for a call that is about to be traced.

        Each of our traces shows JAX a new function, so `jax_explain_cache_misses` would always say
        that it has never seen this one. After the first trace we explain in its place.
        """
        last, self._last_traced = self._last_traced, call.facts
        if not explains_cache_misses() or (last is None and self._arguments is not None):
            return trace

        def explaining(fn: Function) -> T:
            loud = named_like(fn)(lambda *a, **k: jax.explain_cache_misses(True)(fn)(*a, **k))
            if last is not None and self._arguments is not None:
                change = changes.between_calls(last, call.facts)
                cause = change or _SAME_VALUES
                message = "TRACING CACHE MISS at %s: %s has been traced before. %s"
                logging.getLogger("jax.safetrain").warning(
                    message, users_line(), loud.__name__, cause
                )
            with jax.explain_cache_misses(False):
                return trace(loud)

        return explaining

    def note_compile(
        self, call: Description, name: str = "", jaxpr: Jaxpr | None = None, pattern: Pattern = ()
    ) -> None:
        """A call has had to compile. With its program's `jaxpr`, the report records that too."""
        last, self._last_compiled = self._last_compiled, call.facts
        self._compiles += 1
        change, warns = None, self._name is not None and self._compiles == _TOO_MANY
        with never_failing():
            if jaxpr is not None:
                change = lines.note_compile(name, call, jaxpr, pattern, self)
            if warns and change is None:
                change = changes.between_programs(Description(last), Description(call.facts))
        if warns:
            message = f"{self._name} has compiled {_TOO_MANY} times, now at {users_line()}. "
            warn_at_users_line(message + str(change or lines.NO_CHANGE), RecompileWarning)
