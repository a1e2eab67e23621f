"""Variables made with `ref=True`, which hold a `jax.Ref` in place of an array.

Our loops carry arrays. So they read such Variables first, and work on plain Variables.
"""

import jax

from safetrain._models.optional_nnx import nnx
from safetrain._support import map_nodes
from safetrain._types import PyTree


def is_ref(node: object) -> bool:
    return isinstance(node, nnx.Variable) and nnx.variablelib.is_array_ref(node.get_raw_value())


def as_plain(tree: PyTree) -> PyTree:
    """`tree`, with a plain copy of each Variable that holds a reference."""
    return map_nodes(nnx.Variable, lambda x: x.copy(ref=False) if is_ref(x) else x, tree)


def read(tree: PyTree) -> PyTree:
    """`tree`, with arrays in place of its Variables' references. They keep `ref=True`."""

    def with_array(variable: nnx.Variable) -> nnx.Variable:
        return jax.tree.map(lambda ref: ref[...], variable) if is_ref(variable) else variable

    return map_nodes(nnx.Variable, with_array, tree)


def restore(tree: PyTree) -> PyTree:
    """The inverse of `read`: each Variable with `ref=True` gets a new reference."""
    return map_nodes(nnx.Variable, lambda x: x.copy() if x.ref else x, tree)


def update(node: object, state: nnx.State) -> None:
    """`nnx.update`, except that it writes into each reference and does not replace it."""
    refs = {path: x for path, x in nnx.to_flat_state(nnx.state(node)) if is_ref(x)}
    entries = nnx.to_flat_state(state)
    for path, entry in entries:
        if path in refs:
            refs[path].get_raw_value()[...] = entry.get_raw_value()
    nnx.update(node, nnx.from_flat_state([pair for pair in entries if pair[0] not in refs]))
