"""Trace a function, through a `jax.jit` that forgets the function afterwards."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Primitive, Var

from safetrain._compile.fingerprint import Fingerprint, captures_arrays, fingerprint
from safetrain._compile.signature import Args, Kwargs, Miss
from safetrain._guard.wrapping import named_like
from safetrain._jax import jaxprs
from safetrain._jax.checks import verify
from safetrain._jax.intercept import intercept
from safetrain._jax.settings import jit_is_disabled
from safetrain._jax.traces import is_staging


def jit_once(fn: Callable[..., Any], options: Mapping[str, Any]) -> jax.stages.Wrapped:
    """`jax.jit(fn, **options)` for the first signature that it meets. Any other raises `Miss`.

    JAX has not seen it before, so `fn` really is traced. From then on it does not refer to `fn`.
    """
    pending = [fn]

    @named_like(fn)
    def once(*args: Any, **kwargs: Any) -> Any:
        if is_staging() and pending:
            return pending.pop()(*args, **kwargs)
        if is_staging() or jit_is_disabled():
            raise Miss
        # Only `jax_debug_nans` runs a jitted function without tracing it.
        raise FloatingPointError(
            f"invalid value (nan or inf) encountered in jit({name}). Its operations, run one by "
            "one, made none: it may come from an argument, a constant or an optimization."
        )

    name = once.__name__
    jitted = jax.jit(once, **options)
    del vars(once)["__wrapped__"]  # JAX has read the signature and the source line.
    return jitted


class Staged:
    """A traced call.

    Attributes:
        jitted: JAX's own function for this call's signature.
        traced: What its `trace` returned.
        jaxpr: Takes `captured`, then the leaves of the arguments.
        captured: The arrays that the function closed over.
        out_tree: The structure of its result.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Args = (),
        kwargs: Kwargs | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        verify()
        self.jitted = jit_once(fn, options or {})
        self.traced = self.jitted.trace(*args, **(kwargs or {}))
        self.out_tree = self.traced.out_tree
        jaxpr, consts = jaxprs.consts_as_arguments(self.traced.jaxpr)
        self.jaxpr, inner_consts = _hoist_inner_consts(jaxpr)
        self.captured = [*inner_consts, *consts, *jaxprs.captured_tracers(self.traced)]

    @functools.cached_property
    def fingerprint(self) -> Fingerprint | None:
        """What it computes; None if that cannot be compared."""
        return fingerprint(self.jaxpr)

    def capture_floats(self) -> None:
        """Turn the float literals of the top level into captured values, so that they may vary."""
        variables, values = [], []

        def lift(atom: Any) -> Any:
            aval = atom.aval
            if type(atom) is not Literal or aval.dtype != jax.typeof(0.0).dtype:
                return atom
            variables.append(Var(aval))
            values.append(float(atom.val) if aval.weak_type else np.array(atom.val))
            return variables[-1]

        eqns = [eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in self.jaxpr.eqns]
        self.jaxpr = self.jaxpr.replace(eqns=eqns, invars=[*variables, *self.jaxpr.invars])
        self.captured = [*values, *self.captured]

    def evaluate(self, *args: Any) -> Any:
        """Run or re-trace the equations one by one."""
        leaves = jax.tree.leaves(args)
        return self.out_tree.unflatten(jax.core.eval_jaxpr(self.jaxpr, (), *self.captured, *leaves))


def _hoist_inner_consts(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Inline the inner `jit`s that captured arrays, so that those become leading arguments."""
    if not any(_hides_arrays(eqn.primitive, eqn.params) for eqn in jaxpr.eqns):
        return jaxpr, []
    replay = jax.make_jaxpr(functools.partial(_evaluate_inlining, jaxpr))
    return jaxprs.consts_as_arguments(replay(*(var.aval for var in jaxpr.invars)))


def _hides_arrays(primitive: Primitive, params: dict[str, Any]) -> bool:
    inner = jaxprs.inlinable_jaxpr(primitive, params)
    return inner is not None and (
        captures_arrays(inner) or any(_hides_arrays(e.primitive, e.params) for e in inner.eqns)
    )


def _evaluate_inlining(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    def inline(primitive: Primitive, args: Any, params: dict[str, Any]) -> Any:
        if _hides_arrays(primitive, params):
            return _evaluate_inlining(params["jaxpr"], *args)
        return NotImplemented

    with intercept({jaxprs.JIT: inline}):
        return list(jax.core.eval_jaxpr(*jaxprs.open_jaxpr(jaxpr), *args))
