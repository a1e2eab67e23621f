"""Run code as it is, but hand chosen primitives to functions of our own.

This is JAX's extension point for interpreters. It is local to a thread and a `with` block, and it
makes no tracers: concrete values stay concrete, so any Python runs under it unchanged.
"""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax.extend.core as jex
from jax.core import Trace

from safetrain._jax.jaxprs import EqnParams
from safetrain._jax.traces import EVAL_TRACE, current_trace

Handler = Callable[[jex.Primitive, Sequence[Any], EqnParams], object]
"""`(primitive, args, params) -> results`, or `NotImplemented` to leave the call to JAX."""


class _Intercept(Trace):
    def __init__(self, parent: Any, handlers: Mapping[jex.Primitive, Handler]) -> None:
        super().__init__()
        self.parent_trace = parent
        self.requires_low = parent.requires_low
        self._handlers = handlers

    @property
    def _weakref(self) -> "weakref.ref[Trace]":
        """What identifies a trace. To Flax we pass for the enclosing trace, and to JAX we do not.

        Flax refuses to change a Variable under another trace than the one that made it. JAX's
        dispatch would remember that jitted calls took the slow way here, and take it outside too.
        """
        is_for_flax = sys._getframe(1).f_code is jex.get_opaque_trace_state.__code__
        return _outside_interception(self)._weakref if is_for_flax else self._own_weakref

    @_weakref.setter
    def _weakref(self, ref: "weakref.ref[Trace]") -> None:
        self._own_weakref = ref

    def process_primitive(
        self, primitive: jex.Primitive, args: Sequence[object], params: EqnParams, /
    ) -> object:
        handler = self._handlers.get(primitive)
        if handler is not None:
            with jex.set_current_trace(self.parent_trace):
                results = handler(primitive, args, params)
            if results is not NotImplemented:
                return results
        return self.parent_trace.process_primitive(primitive, args, params)

    def stage_value(self, value: object) -> object:
        return self.parent_trace.stage_value(value)

    def process_call(self, *args: object, **kwargs: object) -> object:  # Before jax 0.12.
        return self.parent_trace.process_call(*args, **kwargs)

    def process_shard_map(self, *args: object, **kwargs: object) -> object:
        return self.parent_trace.process_shard_map(*args, **kwargs)

    def process_custom_jvp_call(self, *args: object, **kwargs: object) -> object:
        return self.parent_trace.process_custom_jvp_call(*args, **kwargs)

    def process_custom_vjp_call(self, *args: object, **kwargs: object) -> object:
        return self.parent_trace.process_custom_vjp_call(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.parent_trace, name)


def intercept(handlers: Mapping[jex.Primitive, Handler]) -> AbstractContextManager[object]:
    """Send each primitive in `handlers` to its handler, which runs outside the interception."""
    return jex.set_current_trace(_Intercept(current_trace(), handlers))


def untransformed() -> bool:
    """Whether no JAX transformation encloses the caller."""
    return _outside_interception(jex.find_top_trace(())) is EVAL_TRACE


def _outside_interception(trace: Trace) -> Trace:
    while type(trace) is _Intercept:
        trace = trace.parent_trace
    return trace
