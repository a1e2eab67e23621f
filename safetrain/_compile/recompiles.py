"""Follow the traces and compiles of one function, and tell the user why they recur."""

import collections
import contextlib
import inspect
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import Jaxpr

from safetrain._compile import changes, lines
from safetrain._compile.descriptions import Description, Facts, facts_of
from safetrain._compile.numbers import Pattern
from safetrain._guard.wrapping import named_like
from safetrain._jax.settings import explains_cache_misses
from safetrain.errors import RecompileWarning

T = TypeVar("T")
Function = Callable[..., Any]

# More than `pad_to_bucket` causes for lengths up to 131,072.
_TOO_MANY = 16
_SAME_VALUES = (
    "Its arguments have the same types and static values as in its last trace. So either their "
    "containers, their number, their keywords or the mesh differ, or that trace has been dropped."
)
_NOT_THE_USERS = ("safetrain.", "jax.", "flax.")


class _Count(threading.local):
    programs = 0
    is_noted = False


count = _Count()
"""`programs` is how many this thread has had to make. If `is_noted`, JAX is yet to compile one."""

saved: collections.Counter[str] = collections.Counter()
"""How many compiles upstream would have made in this process and we did not, by their kind."""


def by_name(fn: Function, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call, by the names that `fn` has for them."""
    with contextlib.suppress(TypeError, ValueError):  # A builtin without a signature.
        return dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
    return {"args": args, **kwargs}


def users_line() -> tuple[str, int]:
    """The nearest caller outside safetrain, JAX and Flax, and its `stacklevel` from our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    return f"{frame.f_code.co_filename}:{frame.f_lineno}", level


@contextlib.contextmanager
def never_failing() -> Iterator[None]:
    """A program must not stop because we could not describe it."""
    try:
        yield
    except Exception:
        logging.getLogger("safetrain").warning(
            "safetrain failed to describe a call.", exc_info=True
        )


class Compiled(NamedTuple):
    """What a call is about to compile. `pattern` is that of its `Program`."""

    name: str
    jaxpr: Jaxpr
    pattern: Pattern = ()


class Recompiles(lines.Usage):
    """The traces and compiles of one function.

    Args:
        name: What a `RecompileWarning` calls the function. Without a name there is no warning.
        arguments: Takes a call's function, `args` and `kwargs` to what the user passed, by name.
            It is None for a function of ours, whose arguments would mean nothing to the user.
    """

    def __init__(
        self, name: str | None = None, arguments: Callable[..., dict[str, Any]] | None = by_name
    ) -> None:
        self._name, self._arguments = name, arguments
        self._compiles = 0
        self._last_traced: Facts | None = None
        self._last_compiled: Facts = {}

    def describe(self, fn: Function, args: Any, kwargs: Any) -> Description:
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
                    message, users_line()[0], loud.__name__, cause
                )
            with jax.explain_cache_misses(False):
                return trace(loud)

        return explaining

    def note_compile(self, call: Description, compiled: Compiled | None = None) -> None:
        """A call has had to compile. With `compiled`, that is recorded for the user's line too."""
        last, self._last_compiled = self._last_compiled, call.facts
        self._compiles += 1
        change, warns = None, self._name is not None and self._compiles == _TOO_MANY
        with never_failing():
            if compiled is not None:
                name, jaxpr, pattern = compiled
                change = lines.note_compile(name, call, jaxpr, pattern, self)
            if warns and change is None:
                change = changes.between_programs(Description(last), Description(call.facts))
        if warns:
            line, level = users_line()
            message = f"{self._name} has compiled {_TOO_MANY} times, now at {line}. "
            warnings.warn(message + str(change or lines.NO_CHANGE), RecompileWarning, level)
