"""Take any model apart into a list of arrays and the Python around them, and put it back together.

A model is a pytree, which may hold NNX modules anywhere. Those are taken apart together, as one
graph, so that a Variable that two of them share stays one Variable.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from safetrain._jax.traces import is_staging
from safetrain._nnx import refs
from safetrain._nnx.cycles import freeing_cycles
from safetrain._nnx.optional import nnx
from safetrain._support import is_array
from safetrain.errors import InvalidArgumentError

Path = tuple[Any, ...]
"""The keys, indices and attribute names that lead to an array."""


class Leaf(NamedTuple):
    """One array of a model, or a Python number that stands for one.

    Attributes:
        variable: The NNX Variable that holds it, if one does.
        in_module: Whether it belongs to an NNX module.
    """

    path: Path
    value: Any
    variable: nnx.Variable[Any] | None = None
    in_module: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """All of a model but its arrays.

    Attributes:
        tree: The pytree, down to its NNX objects.
        nodes: Which of that tree's leaves are NNX objects.
        has_modules: Whether any of those is more than a Variable.
        graph: Their graph.
        contents: The structure of `(the tree's other leaves, the graph's state)`.
        statics: The leaves of `contents` that are no arrays, by position.
        refs: The paths, in that state, of the Variables that held a `jax.Ref`. Here they are plain.
    """

    tree: PyTreeDef
    nodes: tuple[int, ...]
    has_modules: bool
    graph: Any
    contents: PyTreeDef
    statics: dict[int, Any]
    refs: frozenset[Path] = frozenset()

    def join(self, arrays: Sequence[Any]) -> Any:
        """A new model of this form. It has references again, unless it is traced or on the host."""
        given, count = iter(arrays), self.contents.num_leaves
        leaves = [self.statics[i] if i in self.statics else next(given) for i in range(count)]
        outer, state = self.contents.unflatten(leaves)
        if self.nodes:
            with freeing_cycles():
                if self.refs and not is_staging():
                    state = nnx.map_state(self._with_ref, state)
                merged = nnx.merge(self.graph, state, copy=True)
                for i in self.nodes:
                    outer[i] = merged.pop(0)
        return self.tree.unflatten(outer)

    def _with_ref(self, path: Path, entry: Any) -> Any:
        is_ref = path in self.refs and isinstance(entry.get_raw_value(), jax.Array)
        return entry.copy(ref=True) if is_ref else entry

    def same_as(self, other: "Form") -> bool:
        """Whether the static parts are equal, as `jax.jit` would compare them."""

        def parts(form: Form) -> Any:
            statics = {i: (type(value), value) for i, value in form.statics.items()}
            return form.tree, form.nodes, form.graph, form.contents, statics

        try:
            return bool(parts(self) == parts(other))
        except (TypeError, ValueError):  # A static field holds an array.
            return False


def take_apart(model: Any) -> tuple[Form, list[Leaf]]:
    """The form of `model`, and its arrays in the order that `Form.join` takes them."""
    with_paths, tree = jax.tree.flatten_with_path(model, is_nnx)
    paths, outer = [plain_path(path) for path, _ in with_paths], [leaf for _, leaf in with_paths]
    nodes = tuple(i for i, leaf in enumerate(outer) if is_nnx(leaf))
    # Equinox keeps settings, such as a dropout rate, in Python floats.
    in_equinox = [
        is_equinox(part)
        for part in jax.tree.leaves(model, lambda node: is_nnx(node) or is_equinox(node))
        for _ in jax.tree.leaves(part, is_nnx)
    ]
    found = [
        Leaf(path, leaf) if _is_array(leaf, () if is_setting else (float, complex)) else None
        for path, leaf, is_setting in zip(paths, outer, in_equinox, strict=True)
        if not is_nnx(leaf)
    ]
    graph = state = None
    with_refs: frozenset[Path] = frozenset()
    if nodes:
        with freeing_cycles():
            graph, state = nnx.split([outer[i] for i in nodes])
            own = {plain_path(keys): x for keys, x in jax.tree.leaves_with_path(state, is_nnx)}
            if with_refs := frozenset(path for path, x in own.items() if refs.is_ref(x)):
                graph, state = nnx.split(nnx.merge(graph, refs.as_plain(state)))
            for keys, entry in jax.tree.leaves_with_path(state, is_nnx):
                number, *inside = path = plain_path(keys)
                place = *paths[nodes[number]], *inside
                if path not in own:
                    raise _shared_ref_error(place)
                found += _leaves_of(entry, own[path], place, outer[nodes[number]])
    values, contents = jax.tree.flatten(([None if is_nnx(x) else x for x in outer], state))
    statics = {i: value for i, value in enumerate(values) if found[i] is None}
    has_modules = any(isinstance(outer[i], nnx.Pytree) for i in nodes)
    form = Form(tree, nodes, has_modules, graph, contents, statics, with_refs)
    return form, [leaf for leaf in found if leaf]


def _shared_ref_error(path: Path) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The Variable {'/'.join(map(str, path))} shares its jax.Ref with another Variable. "
        "To tie them, use one Variable in both places; to part them, use nnx.clone."
    )


def _leaves_of(entry: Any, original: Any, path: Path, owner: Any) -> list[Leaf | None]:
    """What one entry of an NNX state holds. None stands for a leaf that is no array."""
    variable = original if isinstance(original, nnx.Variable) else None
    return [
        # The first key leads to the Variable's value.
        Leaf((*path, *plain_path(keys[1:])), value, variable, isinstance(owner, nnx.Module))
        if _is_array(value, (int, float, complex))
        else None
        for keys, value in jax.tree.leaves_with_path(entry)
    ]


def _is_array(value: Any, numbers: tuple[type, ...]) -> bool:
    return is_array(value) or isinstance(value, (jax.ShapeDtypeStruct, *numbers))


def is_nnx(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def is_equinox(value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "equinox" for kind in type(value).__mro__)


def plain_path(keys: Sequence[Any]) -> Path:
    """JAX's key path, as the keys themselves."""

    def plain(key: Any) -> Any:
        return next((getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)), key)

    return tuple(map(plain, keys))


def in_eval_mode(tree: Any) -> Any:
    """`tree`, with its modules in eval mode. Those of NNX are changed in place."""

    def flag(keys: Sequence[Any], leaf: Any) -> Any:
        return True if plain_path(keys[-1:]) == ("inference",) and leaf is False else leaf

    def switch(node: Any) -> Any:
        if isinstance(node, nnx.Module):
            node.eval()
        # Equinox's own `inference_mode` fails on a model with an `inference` method.
        return jax.tree.map_with_path(flag, node) if is_equinox(node) else node

    return jax.tree.map(switch, tree, is_leaf=lambda node: is_nnx(node) or is_equinox(node))
