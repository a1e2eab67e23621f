"""Run code as it is, but hand chosen primitives to functions of our own.

This is JAX's extension point for interpreters. It is local to a thread and a `with` block, and it
makes no tracers: concrete values stay concrete, so any Python runs under it unchanged.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.extend.core as jex

from safetrain._jax.traces import EVAL_TRACE, current_trace

Handler = Callable[[Any, Any, dict[str, Any]], Any]
"""`(primitive, args, params) -> results`, or `NotImplemented` to leave the call to JAX."""


class _Intercept(jax.core.Trace):
    def __init__(self, parent: Any, handlers: Mapping[Any, Handler]) -> None:
        super().__init__()
        self.parent_trace = parent
        self.requires_low = parent.requires_low
        self._handlers = handlers

    @property
    def _weakref(self) -> Any:
        """Flax refuses to change a Variable at another trace level, and this is no level.

        To JAX we must stay distinct: its dispatch would remember that jitted calls took the slow
        way here, and go on taking it outside.
        """
        is_for_flax = sys._getframe(1).f_code is jex.get_opaque_trace_state.__code__
        return _outside_interception(self)._weakref if is_for_flax else self._own_weakref

    @_weakref.setter
    def _weakref(self, ref: "weakref.ref[_Intercept]") -> None:
        self._own_weakref = ref

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        handler = self._handlers.get(primitive)
        if handler is not None:
            with jex.set_current_trace(self.parent_trace):
                results = handler(primitive, args, params)
            if results is not NotImplemented:
                return results
        return self.parent_trace.process_primitive(primitive, args, params)

    def stage_value(self, value: Any) -> Any:
        return self.parent_trace.stage_value(value)

    def process_call(self, *args: Any, **kwargs: Any) -> Any:  # Before jax 0.12.
        return self.parent_trace.process_call(*args, **kwargs)

    def process_shard_map(self, *args: Any, **kwargs: Any) -> Any:
        return self.parent_trace.process_shard_map(*args, **kwargs)

    def process_custom_jvp_call(self, *args: Any, **kwargs: Any) -> Any:
        return self.parent_trace.process_custom_jvp_call(*args, **kwargs)

    def process_custom_vjp_call(self, *args: Any, **kwargs: Any) -> Any:
        return self.parent_trace.process_custom_vjp_call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)


@contextmanager
def intercept(handlers: Mapping[Any, Handler]) -> Iterator[None]:
    """Send each primitive in `handlers` to its handler, which runs outside the interception."""
    with jex.set_current_trace(_Intercept(current_trace(), handlers)):
        yield


def untransformed() -> bool:
    """Whether no JAX transformation encloses the caller."""
    return _outside_interception(jex.find_top_trace(())) is EVAL_TRACE


def _outside_interception(trace: Any) -> Any:
    while type(trace) is _Intercept:
        trace = trace.parent_trace
    return trace
