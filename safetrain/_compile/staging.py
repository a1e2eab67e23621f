"""Trace a function, through a `jax.jit` that forgets the function afterwards."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Primitive, Var
from jax.tree_util import PyTreeDef

from safetrain._compile.fingerprint import Fingerprint, captures_arrays, fingerprint
from safetrain._compile.signature import Args, Kwargs, Miss, is_builtin
from safetrain._guard.wrapping import named_like
from safetrain._jax import jaxprs, operands, originals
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
    jitted = originals.jit(once, **options)
    del vars(once)["__wrapped__"]  # JAX has read the signature and the source line.
    return jitted


class Staged:
    """A traced call.

    Attributes:
        jitted: JAX's own function for this call's signature.
        stand_in: With `hide_nodes`, the structure of the arguments that `jitted` takes.
        traced: What its `trace` returned.
        jaxpr: Takes `captured`, then the leaves of the arguments.
        captured: The arrays that the function closed over.
        out_tree: The structure of its result.
    """

    def __init__(
        self,
        jitted: jax.stages.Wrapped,
        traced: jax.stages.Traced,
        stand_in: PyTreeDef | None,
        out_tree: PyTreeDef,
    ) -> None:
        self.jitted, self.traced, self.stand_in, self.out_tree = jitted, traced, stand_in, out_tree
        jaxpr, consts = jaxprs.consts_as_arguments(traced.jaxpr)
        jaxpr, of_bodies = _hoist_consts_of_bodies(jaxpr)
        self.jaxpr, inner_consts = _hoist_inner_consts(jaxpr)
        self.captured = [*inner_consts, *of_bodies, *consts, *jaxprs.captured_tracers(traced)]

    @classmethod
    def of(
        cls,
        fn: Callable[..., Any],
        args: Args = (),
        kwargs: Kwargs | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        hide_nodes: bool = False,
    ) -> "Staged":
        """Trace `fn(*args, **kwargs)`.

        Args:
            hide_nodes: Show JAX no custom node of the arguments or the result. Its caches would
                keep their static fields, even after the function has died.
        """
        verify()
        kwargs, out_trees, stand_in = kwargs or {}, list[PyTreeDef](), None
        if hide_nodes:
            fn = _on_leaves(fn, jax.tree.structure((args, kwargs)), out_trees)
            args = tuple(map(_Leaves.of, args))
            kwargs = {name: _Leaves.of(value) for name, value in kwargs.items()}
            stand_in = jax.tree.structure((args, kwargs))
        jitted = jit_once(fn, options or {})
        traced = jitted.trace(*args, **kwargs)
        return cls(jitted, traced, stand_in, out_trees.pop() if hide_nodes else traced.out_tree)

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


@jax.tree_util.register_pytree_with_keys_class
class _Leaves:
    """Stands in for an argument. JAX's errors still name each leaf by its path."""

    def __init__(self, paths: tuple[str, ...], leaves: Iterable[Any]) -> None:
        self._paths, self._leaves = paths, list(leaves)

    @classmethod
    def of(cls, tree: Any) -> "_Leaves":
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
        return cls(tuple(paths), jax.tree.leaves(tree))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[str, Any]], tuple[str, ...]]:
        return list(zip(self._paths, self._leaves, strict=True)), self._paths

    @classmethod
    def tree_unflatten(cls, paths: tuple[str, ...], leaves: Iterable[Any]) -> "_Leaves":
        return cls(paths, leaves)


def _on_leaves(fn: Callable[..., Any], in_tree: PyTreeDef, out_trees: list[PyTreeDef]) -> Any:
    """`fn` for stand-ins. A result with custom nodes comes as a list, as a program's does."""

    @named_like(fn)
    def flat(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = in_tree.unflatten(jax.tree.leaves((args, kwargs)))
        leaves, tree = jax.tree.flatten(fn(*args, **kwargs))
        out_trees.append(tree)
        return tree.unflatten(leaves) if is_builtin(tree) else leaves

    return flat


def _hoist_consts_of_bodies(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Make leading arguments of the arrays that the bodies of its loops and branches hold.

    JAX does that itself for a body that it traces, but not for what a backward rule closes over.
    """
    eqns, variables, values = list(jaxpr.eqns), list[Var](), list[Any]()
    for index, eqn in enumerate(eqns):
        bodies = jaxprs.inner_jaxprs(eqn.params) if eqn.primitive in jaxprs.CONTROL_FLOW else []
        if any(map(captures_arrays, bodies)) and operands.takes_operands(eqn):
            held = [var for body in bodies for var in jaxprs.open_jaxpr(body)[0].constvars]
            if len(set(held)) < len(held):  # Two branches are one jaxpr.
                continue
            extra = [Var(var.aval) for var in held]
            opened = [jaxprs.taking_consts(body, held) for body in bodies]
            params = jaxprs.with_inner_jaxprs(eqn.params, opened)
            eqns[index] = operands.with_operands(eqn.replace(params=params), extra)
            variables += extra
            values += [const for body in bodies for const in jaxprs.open_jaxpr(body)[1]]
    return (jaxprs.with_first_inputs(jaxpr, variables, eqns=eqns) if values else jaxpr), values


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
