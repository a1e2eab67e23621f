"""Flax's own `nnx.jit`, with a dispatcher of ours in place of its `jax.jit`.

So Flax still says what a call means: how graphs become pytrees, what comes back, and what is an
error. A `BridgedCall` carries one call's function and dispatcher through Flax's code, and notes
what went by. Flax's wrapper is in a reference cycle, so it must not hold either of them.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence

import jax

from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.jit import given_options
from safetrain._guard.wrapping import named_like
from safetrain._jax.traces import is_staging
from safetrain._nnx.internals import flax_jit, replace_jax_jit
from safetrain._nnx.reader import Reader, Unreadable, survey
from safetrain._types import Args, Function, Kwargs, PyTree

Survey = tuple[Reader, Sequence[object]]
"""A reader for a call's arguments, and their static values."""

_current: contextvars.ContextVar["BridgedCall"] = contextvars.ContextVar("nnx_call")


class Bridge:
    """What the calls of one function have in common.

    Args:
        options: For `nnx.jit`, with `graph` and `graph_updates` among them.

    Attributes:
        options: For `jax.jit`.
        updates_graph: Changes to the structure of a module reach the caller.
        as_upstream: Flax's own `nnx.jit`, with these options.
        wrapper: Flax's jitted function, which runs the current `BridgedCall`.
        pure: The function of pytrees that Flax would have given to `jax.jit`.
    """

    def __init__(self, fun: Function, options: Kwargs) -> None:
        def stand_in(*args: PyTree, **kwargs: PyTree) -> PyTree:
            return _current.get().run_function(args, kwargs)

        with contextlib.suppress(TypeError, ValueError):  # A builtin without a signature.
            vars(stand_in)["__signature__"] = inspect.signature(fun)
        self.wrapper = flax_jit(stand_in, **options)
        self.pure, shardings = replace_jax_jit(self.wrapper, _run_program)
        self.options = {k: v for k, v in options.items() if not k.startswith("graph")}
        if any(name.endswith("_shardings") for name in options):
            self.options = given_options(self.options | shardings)
        self.updates_graph = options["graph"] and options["graph_updates"]
        self.as_upstream: Function = functools.partial(flax_jit, **options)


def _run_program(*args: PyTree, **kwargs: PyTree) -> PyTree:
    """What Flax's wrapper calls in place of its `jax.jit`."""
    call = _current.get()
    outputs = call.dispatcher.bind(call.of_pytrees())(*args, **kwargs)
    call.report_survey()
    call.pytrees = args, kwargs
    call.inputs, call.outputs = jax.tree.leaves(call.pytrees), jax.tree.leaves(outputs)
    return outputs


def _trace_program(*args: PyTree, **kwargs: PyTree) -> jax.stages.Traced:
    call = _current.get()
    traced = call.dispatcher.trace(call.of_pytrees(), args, kwargs)
    call.report_survey()
    return traced


vars(_run_program)["trace"] = _trace_program


class BridgedCall:
    """One call through Flax's wrapper, and what has been seen of it so far.

    Args:
        on_survey: Is called before Flax changes the caller's objects. It is given None if the
            function was not traced, or if its arguments are unreadable.

    Attributes:
        pytrees: The arguments, as Flax gave them to the dispatcher.
        inputs, outputs: The leaves that the program took and gave.
    """

    def __init__(
        self,
        bridge: Bridge,
        fn: Function,
        dispatcher: Dispatcher,
        on_survey: Callable[[Survey | None], None] | None,
    ) -> None:
        self._bridge, self._fn, self.dispatcher = bridge, fn, dispatcher
        self._on_survey = on_survey
        self._tracers: dict[int, int] = {}
        self._survey: Survey | None = None
        self.pytrees: tuple[Args, Kwargs] = (), {}
        self.inputs: list[object] = []
        self.outputs: list[object] = []

    def through(self, method: Function, args: Args, kwargs: Kwargs) -> PyTree:
        """Call Flax's wrapper, or a method of it."""
        token = _current.set(self)
        try:
            return method(*args, **kwargs)
        finally:
            _current.reset(token)

    def run_function(self, args: Args, kwargs: Kwargs) -> PyTree:
        if self._on_survey is not None and is_staging():
            with contextlib.suppress(Unreadable):
                self._survey = survey((args, kwargs), self._tracers)
        return self._fn(*args, **kwargs)

    def of_pytrees(self) -> Function:
        """The function for the dispatcher to trace, under the name of the user's."""

        @named_like(self._fn)
        def of_pytrees(*args: PyTree, **kwargs: PyTree) -> PyTree:
            self._tracers = {id(x): i for i, x in enumerate(jax.tree.leaves((args, kwargs)))}
            return self._bridge.pure(*args, **kwargs)

        vars(of_pytrees)["static_arguments"] = getattr(self._fn, "static_arguments", None)
        return of_pytrees

    def report_survey(self) -> None:
        if self._on_survey is not None:
            self._on_survey(self._survey)
