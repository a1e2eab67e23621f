"""Flax's own `nnx.jit`, with a dispatcher of ours in place of its `jax.jit`.

So Flax still says what a call means: how graphs become pytrees, what comes back, and what is an
error. A `Call` carries one call's function and dispatcher through Flax's code, and notes what went
by. Flax's wrapper is in a reference cycle, and therefore holds neither.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.jit import given_options
from safetrain._compile.signature import Args, Kwargs
from safetrain._guard.wrapping import named_like
from safetrain._jax.traces import is_staging
from safetrain._nnx.internals import flax_jit, replace_jax_jit
from safetrain._nnx.reader import Reader, Unreadable, survey

_current: contextvars.ContextVar["Call"] = contextvars.ContextVar("nnx_call")


class Bridge:
    """What the calls of one function have in common.

    Args:
        options: For `nnx.jit`, with `graph` and `graph_updates` among them.

    Attributes:
        options: For `jax.jit`.
        updates_graph: Changes to the structure of a module reach the caller.
        as_upstream: Takes a function to Flax's own jitted one.
    """

    def __init__(self, fun: Callable[..., Any], options: dict[str, Any]) -> None:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return _current.get().run_function(args, kwargs)

        with contextlib.suppress(TypeError, ValueError):  # A builtin without a signature.
            vars(stand_in)["__signature__"] = inspect.signature(fun)
        self.wrapper: Any = flax_jit(stand_in, **options)
        self.pure, shardings = replace_jax_jit(self.wrapper, _in_place_of_jit)
        self.options = {k: v for k, v in options.items() if not k.startswith("graph")}
        if any(name.endswith("_shardings") for name in options):
            self.options = given_options(self.options | shardings)
        self.updates_graph = options["graph"] and options["graph_updates"]
        self.as_upstream: Callable[..., Any] = functools.partial(flax_jit, **options)


def _in_place_of_jit(*args: Any, **kwargs: Any) -> Any:
    return _current.get().run_program(args, kwargs)


def _trace_in_place_of_jit(*args: Any, **kwargs: Any) -> Any:
    return _current.get().trace_program(args, kwargs)


vars(_in_place_of_jit)["trace"] = _trace_in_place_of_jit


class Call:
    """One call that goes Flax's way.

    Args:
        on_survey: Is given a reader and the static values, if the function was traced and they
            could be found, before Flax changes the caller's objects.

    Attributes:
        pytrees: The arguments, as Flax gave them to the dispatcher.
        inputs, outputs: The leaves that the program took and gave.
    """

    def __init__(
        self,
        bridge: Bridge,
        fn: Callable[..., Any],
        dispatcher: Dispatcher,
        on_survey: Callable[[tuple[Reader, Sequence[Any]] | None], None] | None,
    ) -> None:
        self._bridge, self._fn, self._dispatcher = bridge, fn, dispatcher
        self._on_survey = on_survey
        self._tracers: dict[int, int] = {}
        self._survey: tuple[Reader, Sequence[Any]] | None = None
        self.pytrees: tuple[Args, Kwargs] = (), {}
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []

    def through(self, method: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Call Flax's wrapper, or a method of it."""
        token = _current.set(self)
        try:
            return method(*args, **kwargs)
        finally:
            _current.reset(token)

    def run_program(self, args: Args, kwargs: Kwargs) -> Any:
        outputs = self._dispatcher.bind(self._of_pytrees())(*args, **kwargs)
        self._report_survey()
        self.pytrees = args, kwargs
        self.inputs, self.outputs = jax.tree.leaves(self.pytrees), jax.tree.leaves(outputs)
        return outputs

    def trace_program(self, args: Args, kwargs: Kwargs) -> Any:
        traced = self._dispatcher.trace(self._of_pytrees(), args, kwargs)
        self._report_survey()
        return traced

    def run_function(self, args: Args, kwargs: Kwargs) -> Any:
        if self._on_survey is not None and is_staging():
            with contextlib.suppress(Unreadable):
                self._survey = survey((args, kwargs), self._tracers)
        return self._fn(*args, **kwargs)

    def _of_pytrees(self) -> Callable[..., Any]:
        @named_like(self._fn)
        def of_pytrees(*args: Any, **kwargs: Any) -> Any:
            self._tracers = {id(x): i for i, x in enumerate(jax.tree.leaves((args, kwargs)))}
            return self._bridge.pure(*args, **kwargs)

        vars(of_pytrees)["static_arguments"] = getattr(self._fn, "static_arguments", None)
        return of_pytrees

    def _report_survey(self) -> None:
        if self._on_survey is not None:
            self._on_survey(self._survey)
