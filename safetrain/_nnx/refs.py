"""Variables made with `ref=True`, which hold a `jax.Ref` in place of an array.

Our loops carry arrays. So they read such Variables first, and work on plain ones.
"""

from typing import Any

import jax

from safetrain._nnx.optional import nnx


def is_ref(node: Any) -> bool:
    return _is_variable(node) and nnx.variablelib.is_array_ref(node.get_raw_value())


def as_plain(tree: Any) -> Any:
    """`tree`, with a plain copy of each such Variable."""
    return jax.tree.map(lambda x: x.copy(ref=False) if is_ref(x) else x, tree, is_leaf=_is_variable)


def opened(tree: Any) -> Any:
    """`tree`, with arrays in those Variables, which are still marked for `closed`."""

    def read(node: Any) -> Any:
        return jax.tree.map(lambda ref: ref[...], node) if is_ref(node) else node

    return jax.tree.map(read, tree, is_leaf=_is_variable)


def closed(tree: Any) -> Any:
    """The inverse of `opened`."""

    def close(node: Any) -> Any:
        return node.copy() if _is_variable(node) and node.ref else node

    return jax.tree.map(close, tree, is_leaf=_is_variable)


def update(node: Any, state: nnx.State[Any, Any]) -> None:
    """`nnx.update`, which writes into a reference where that would replace it."""
    refs = {path: x for path, x in nnx.to_flat_state(nnx.state(node)) if is_ref(x)}
    entries = nnx.to_flat_state(state)
    for path, entry in entries:
        if path in refs:
            refs[path].get_raw_value()[...] = entry.get_raw_value()
    nnx.update(node, nnx.from_flat_state([pair for pair in entries if pair[0] not in refs]))


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)
