"""Trace a function, through a `jax.jit` that forgets the function afterwards."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var
from jax.tree_util import PyTreeDef

from safetrain._compile.call import Miss, is_builtin
from safetrain._compile.captured import CapturedArray, with_captured_as_arguments
from safetrain._compile.fingerprint import Fingerprint, fingerprint
from safetrain._guard.wrapping import named_like
from safetrain._jax import originals
from safetrain._jax.checks import verify
from safetrain._jax.settings import jit_is_disabled
from safetrain._jax.traces import current_trace, freed_on_error, is_staging
from safetrain._types import Args, Function, Kwargs, PyTree


def jit_once(fn: Function, options: Kwargs) -> jax.stages.Wrapped:
    """`jax.jit(fn, **options)` for the first signature that it meets. Any other raises `Miss`.

    Call it at once. JAX has not seen it before, so `fn` really is traced. From then on it does not
    refer to `fn`.
    """
    pending = [(fn, current_trace())]

    @named_like(fn)
    def once(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if is_staging() and pending:
            function, outer = pending.pop()
            with freed_on_error(outer):
                return function(*args, **kwargs)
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


@dataclasses.dataclass(frozen=True, eq=False)
class TracedCall:
    """What tracing one call gave. It refers to the user's arrays and objects, so it is not kept.

    Attributes:
        jaxpr: Takes `captured`, then the leaves of the arguments.
        captured: The arrays that the function closed over.
        out_tree: The structure of the result.
        options: Those of `jax.jit` that it was traced with.
        jitted: JAX's own function for this call's signature.
        jax_traced: What `jitted.trace` returned.
        stand_in: With `hide_nodes`, the structure of the arguments that `jitted` takes.
    """

    jaxpr: Jaxpr
    captured: list[CapturedArray]
    out_tree: PyTreeDef
    options: Kwargs
    jitted: jax.stages.Wrapped
    jax_traced: jax.stages.Traced
    stand_in: PyTreeDef | None

    @classmethod
    def of(
        cls,
        fn: Function,
        args: Args = (),
        kwargs: Kwargs | None = None,
        options: Kwargs | None = None,
        *,
        hide_nodes: bool = False,
    ) -> "TracedCall":
        """Trace `fn(*args, **kwargs)`.

        Args:
            hide_nodes: Show JAX no custom node of the arguments or the result. Its caches would
                keep their static fields, even after the function has died.
        """
        verify()
        kwargs, options, out_trees, stand_in = kwargs or {}, options or {}, list[PyTreeDef](), None
        if hide_nodes:
            fn = _on_leaves(fn, jax.tree.structure((args, kwargs)), out_trees)
            args = tuple(map(_Leaves.of, args))
            kwargs = {name: _Leaves.of(value) for name, value in kwargs.items()}
            stand_in = jax.tree.structure((args, kwargs))
        jitted = jit_once(fn, options)
        traced = jitted.trace(*args, **kwargs)
        out_tree = out_trees.pop() if hide_nodes else traced.out_tree
        return cls(*with_captured_as_arguments(traced), out_tree, options, jitted, traced, stand_in)

    @functools.cached_property
    def fingerprint(self) -> Fingerprint | None:
        """What it computes; None if that cannot be compared."""
        return fingerprint(self.jaxpr)

    def with_floats_captured(self) -> "TracedCall":
        """With the float literals of the top level as captured values, so that they may vary."""
        variables, values = list[Var](), list[Any]()

        def lift(atom: Any) -> Any:
            aval = atom.aval
            if type(atom) is not Literal or aval.dtype != jax.typeof(0.0).dtype:
                return atom
            variables.append(Var(aval))
            values.append(float(atom.val) if aval.weak_type else np.array(atom.val))
            return variables[-1]

        eqns = [eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in self.jaxpr.eqns]
        jaxpr = self.jaxpr.replace(eqns=eqns, invars=[*variables, *self.jaxpr.invars])
        return dataclasses.replace(self, jaxpr=jaxpr, captured=[*values, *self.captured])

    def evaluate(self, *args: PyTree) -> PyTree:
        """Run or re-trace the equations one by one."""
        leaves = jax.tree.leaves(args)
        return self.out_tree.unflatten(jax.core.eval_jaxpr(self.jaxpr, (), *self.captured, *leaves))


@jax.tree_util.register_pytree_with_keys_class
class _Leaves:
    """Stands in for an argument. JAX's errors still name each leaf by its path."""

    def __init__(self, paths: tuple[str, ...], leaves: Iterable[object]) -> None:
        self._paths, self._leaves = paths, list(leaves)

    @classmethod
    def of(cls, tree: PyTree) -> "_Leaves":
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
        return cls(tuple(paths), jax.tree.leaves(tree))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[str, object]], tuple[str, ...]]:
        return list(zip(self._paths, self._leaves, strict=True)), self._paths

    @classmethod
    def tree_unflatten(cls, paths: tuple[str, ...], leaves: Iterable[object]) -> "_Leaves":
        return cls(paths, leaves)


def _on_leaves(fn: Function, in_tree: PyTreeDef, out_trees: list[PyTreeDef]) -> Function:
    """`fn` for stand-ins. A result with custom nodes comes as a list, as a program's does."""

    @named_like(fn)
    def flat(*args: _Leaves, **kwargs: _Leaves) -> PyTree:
        args, kwargs = in_tree.unflatten(jax.tree.leaves((args, kwargs)))
        leaves, tree = jax.tree.flatten(fn(*args, **kwargs))
        out_trees.append(tree)
        return tree.unflatten(leaves) if is_builtin(tree) else leaves

    return flat
