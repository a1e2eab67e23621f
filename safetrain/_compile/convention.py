"""How a program takes its arguments and returns its result."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from safetrain._compile.keys import is_plain, plain_key
from safetrain._compile.signature import Args, Kwargs, is_builtin
from safetrain._compile.staging import Staged
from safetrain._jax.jaxprs import donated_leaves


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
    options: Mapping[str, Any]

    @classmethod
    def of(cls, staged: Staged, tree: PyTreeDef, options: Mapping[str, Any]) -> "Convention":
        """The convention for a call with arguments like `tree`, traced with these `jit` options.

        JAX has already resolved numbers and names, and checked the shardings against the trees.
        """
        first = len(staged.captured)
        in_tree, out_tree = tree, staged.out_tree
        if not is_builtin(in_tree):
            in_tree = jax.tree.structure(((0,) * in_tree.num_leaves, {}))
        if not is_builtin(out_tree):
            out_tree = jax.tree.structure([0] * out_tree.num_leaves)

        ours = {k: v for k, v in options.items() if not k.startswith(("static_", "donate_"))}
        args, kwargs = in_tree.unflatten(donated_leaves(staged.traced))
        ours["donate_argnums"] = tuple(first + i for i, arg in enumerate(args) if _any(arg))
        ours["donate_argnames"] = tuple(name for name, arg in kwargs.items() if _any(arg))
        if "in_shardings" in options:
            given = options["in_shardings"]
            positional = staged.traced.in_tree.children()[0]
            ours["in_shardings"] = (None,) * first + in_tree.unflatten(_spread(given, positional))[
                0
            ]
        if "out_shardings" in options:
            given = options["out_shardings"]
            ours["out_shardings"] = out_tree.unflatten(_spread(given, staged.out_tree))
        return cls(first, in_tree, out_tree, ours)

    def extended(self, count: int, says_when_done: bool) -> "Convention":
        """With `count` more arguments in front, and perhaps a scalar beside the result."""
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

    def arguments(self, captured: Sequence[Any], leaves: Sequence[Any]) -> tuple[Args, Kwargs]:
        """What to call the program with."""
        args, kwargs = self.in_tree.unflatten(leaves)
        return (*captured, *args), kwargs


def _any(flags: Any) -> bool:
    return any(jax.tree.leaves(flags))


def _spread(prefix: Any, tree: PyTreeDef) -> list[Any]:
    """The entry of `prefix` for each leaf of `tree`, without building the user's nodes."""
    entries, outline = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    counts = _leaves_under(outline, tree)
    return [entry for entry, count in zip(entries, counts, strict=True) for _ in range(count)]


def _leaves_under(outline: PyTreeDef, tree: PyTreeDef) -> list[int]:
    if outline.node_data() is None:
        return [tree.num_leaves]
    pairs = zip(outline.children(), tree.children(), strict=True)
    return [count for pair in pairs for count in _leaves_under(*pair)]
