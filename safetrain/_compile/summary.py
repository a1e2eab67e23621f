"""What a specialization remembers of the call that was traced."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from safetrain._compile.call import Miss, Signature, is_builtin
from safetrain._compile.convention import Convention
from safetrain._compile.fingerprint import Fingerprint, fingerprint
from safetrain._compile.tracing import TracedCall
from safetrain._compile.weak_trees import StaticObjects, WeakTrees
from safetrain._jax.jaxprs import AnyJaxpr, donated_leaves
from safetrain._types import Function, PyTree

Trees = WeakTrees[tuple[PyTreeDef, PyTreeDef]]


@dataclasses.dataclass(frozen=True, eq=False)
class TraceSummary:
    """The facts about a `TracedCall` that later calls need. It keeps nothing of the user's alive.

    Attributes:
        signature_hash, types, settings: Of the call's signature.
        trees: The structures of the arguments and of the result. Nothing else of ours holds them.
        flattens, unflattens: The arguments, or the result, have custom pytree nodes. So the program
            takes, or returns, a flat list of leaves.
        donated: For each leaf of the arguments, whether the call donates it.
        has_effects: Running the program twice could be noticed, as with a print or a callback.
    """

    name: str
    signature_hash: int
    types: tuple[jax.core.AbstractValue, ...]
    settings: Hashable
    trees: Trees
    flattens: bool
    unflattens: bool
    convention: Convention
    donated: tuple[bool, ...]
    has_effects: bool

    @classmethod
    def of(cls, traced: TracedCall, signature: Signature, objects: StaticObjects) -> "TraceSummary":
        has_callbacks = traced.fingerprint is not None and traced.fingerprint.has_callbacks
        return cls(
            name=traced.jax_traced.fun_name,
            signature_hash=hash(signature),
            types=signature.types,
            settings=signature.settings,
            trees=WeakTrees((signature.tree, traced.out_tree), objects),
            flattens=not is_builtin(signature.tree),
            unflattens=not is_builtin(traced.out_tree),
            convention=Convention.of(traced, signature.tree),
            donated=donated_leaves(traced.jax_traced),
            has_effects=bool(traced.jaxpr.effects) or has_callbacks,
        )

    def has_tree(self, tree: PyTreeDef) -> bool:
        try:
            return self.trees.get()[0] == tree
        except Miss:
            return False

    def has_signature(self, signature: Signature) -> bool:
        is_alike = (self.types, self.settings) == (signature.types, signature.settings)
        return is_alike and self.has_tree(signature.tree)

    def in_callers_trees(self, run: Function) -> tuple[Function, Function | None]:
        """Make a program's `run` take and return the caller's own pytrees.

        Returns:
            That function and, if it must flatten its arguments, one that takes their leaves.
        """
        if self.unflattens:
            run = functools.partial(_call_unflattening, run, self.trees)
        if not self.flattens:
            return run, None
        return functools.partial(_call_flattened, run, self.trees), run


class Unmatched(NamedTuple):
    """The jaxpr of a trace that has no program yet. Its fingerprint is None if it has none."""

    jaxpr: Jaxpr
    fingerprint: Fingerprint | None

    def current_fingerprint(self) -> Fingerprint | None:
        """`lower` may have traced the call long ago, and a NumPy array in it have changed since."""
        found = self.fingerprint
        return found if found is None or found.is_current() else fingerprint(self.jaxpr)


class JaxFunction(NamedTuple):
    """JAX's own function for a trace: for `lower`, and for the calls that no shared program takes.

    Attributes:
        call: Takes the caller's arguments.
        jitted: The result of `jax.jit`. None if JAX saw stand-ins for the caller's arguments.
        closed_jaxpr: JAX's jaxpr for the trace, whose constants are the captured arrays.
    """

    call: Function
    jitted: jax.stages.Wrapped | None
    closed_jaxpr: "AnyJaxpr | None" = None

    @classmethod
    def of(cls, traced: TracedCall, summary: TraceSummary) -> "JaxFunction":
        if traced.stand_in is None:
            return cls(traced.jitted, traced.jitted, traced.jax_traced.jaxpr)
        on_leaves = functools.partial(call_as_tree, traced.jitted, traced.stand_in)
        # Unlike a program, it takes leaves even if the arguments are builtin trees.
        call, _ = dataclasses.replace(summary, flattens=True).in_callers_trees(on_leaves)
        return cls(call, None, traced.jax_traced.jaxpr)


def call_as_tree(call: Function, tree: PyTreeDef, /, *leaves: object) -> PyTree:
    args, kwargs = tree.unflatten(leaves)
    return call(*args, **kwargs)


def _call_unflattening(call: Function, trees: Trees, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    return trees.get()[1].unflatten(call(*args, **kwargs))


def _call_flattened(call: Function, trees: Trees, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
    if tree != trees.get()[0]:
        raise Miss
    return call(*leaves)
