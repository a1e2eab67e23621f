"""How a program takes its arguments and returns its result."""

import dataclasses
from collections.abc import Hashable

import jax
from jax.tree_util import PyTreeDef

from safetrain._compile.call import is_builtin
from safetrain._compile.keys import is_plain, plain_key
from safetrain._compile.tracing import TracedCall
from safetrain._jax.jaxprs import donated_leaves
from safetrain._types import Kwargs, PyTree


@dataclasses.dataclass(frozen=True)
class Convention:
    """A program is called as `program(*captured, *args, **kwargs)`.

    Custom pytree nodes carry the user's objects, which the cache must neither keep nor compare. So
    a program takes and returns their leaves. Builtin trees stay whole, which is faster.

    Attributes:
        num_captured: How many captured arrays come first.
        in_tree: The structure of `(args, kwargs)`.
        out_tree: The structure of the result.
        options: For the program's `jax.jit`.
    """

    num_captured: int
    in_tree: PyTreeDef
    out_tree: PyTreeDef
    options: Kwargs

    @classmethod
    def of(cls, traced: TracedCall, tree: PyTreeDef) -> "Convention":
        """The convention for a traced call, whose arguments have the structure `tree`.

        JAX has already resolved numbers and names, and checked the shardings against the trees.
        """
        first, options = len(traced.captured), traced.options
        in_tree, out_tree = tree, traced.out_tree
        if not is_builtin(in_tree):
            in_tree = jax.tree.structure(((0,) * in_tree.num_leaves, {}))
        if not is_builtin(out_tree):
            out_tree = jax.tree.structure([0] * out_tree.num_leaves)

        ours = {k: v for k, v in options.items() if not k.startswith(("static_", "donate_"))}
        args, kwargs = in_tree.unflatten(donated_leaves(traced.jax_traced))
        ours["donate_argnums"] = tuple(first + i for i, arg in enumerate(args) if _any(arg))
        ours["donate_argnames"] = tuple(name for name, arg in kwargs.items() if _any(arg))
        if "in_shardings" in options:
            positional = traced.jax_traced.in_tree.children()[0]
            shardings, _ = in_tree.unflatten(_spread(options["in_shardings"], positional))
            ours["in_shardings"] = (None,) * first + shardings
        if "out_shardings" in options:
            shardings = _spread(options["out_shardings"], traced.out_tree)
            ours["out_shardings"] = out_tree.unflatten(shardings)
        return cls(first, in_tree, out_tree, ours)

    def extended(self, count: int, says_when_done: bool) -> "Convention":
        """With `count` more arguments in front, and perhaps a result that says when it is done."""
        options, out_tree = dict(self.options), self.out_tree
        options["donate_argnums"] = tuple(count + i for i in options["donate_argnums"])
        if "in_shardings" in options:
            options["in_shardings"] = (None,) * count + options["in_shardings"]
        if says_when_done:
            out_tree = jax.tree.structure((out_tree.unflatten([0] * out_tree.num_leaves), 0))
            if "out_shardings" in options:
                options["out_shardings"] = options["out_shardings"], None
        return Convention(self.num_captured + count, self.in_tree, out_tree, options)

    def key(self) -> Hashable:
        leaves, tree = jax.tree.flatten(self.options)
        values = [plain_key(leaf) if is_plain(leaf) else leaf for leaf in leaves]
        return self.num_captured, self.in_tree, self.out_tree, tree, *values


def _any(flags: PyTree) -> bool:
    return any(jax.tree.leaves(flags))


def _spread(prefix: PyTree, tree: PyTreeDef) -> list[object]:
    """The entry of `prefix` for each leaf of `tree`, without building the user's nodes."""
    entries, prefix_tree = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    counts = _leaves_under(prefix_tree, tree)
    return [entry for entry, count in zip(entries, counts, strict=True) for _ in range(count)]


def _leaves_under(prefix_tree: PyTreeDef, tree: PyTreeDef) -> list[int]:
    if prefix_tree.node_data() is None:
        return [tree.num_leaves]
    pairs = zip(prefix_tree.children(), tree.children(), strict=True)
    return [count for pair in pairs for count in _leaves_under(*pair)]
