"""Take any model apart into a list of arrays and the Python around them, and put it back together.

A model is a pytree, which may hold NNX modules anywhere. Those are taken apart together, as one
graph, so that a Variable that two of them share stays one Variable.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath, PyTreeDef

from safetrain._jax.traces import is_staging
from safetrain._models import refs
from safetrain._models.cycles import freeing_cycles
from safetrain._models.optional_nnx import nnx
from safetrain._support import is_array
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError

PlainPath = tuple[Any, ...]
"""The keys, indices and attribute names that lead to an array."""


class Leaf(NamedTuple):
    """One array of a model, or a Python number that stands for one.

    Attributes:
        variable: The NNX Variable that holds it, if one does.
        in_module: Whether it belongs to an NNX module.
    """

    path: PlainPath
    value: Any
    variable: nnx.Variable | None = None
    in_module: bool = False

    @property
    def is_random_state(self) -> bool:
        """Whether it is the key or the count of an NNX random stream."""
        return isinstance(self.variable, nnx.RngState)


class HoldsStructures:
    """A base for what has pytree structures among its attributes, and may be pickled or copied.

    Equinox can rebuild no module from a copy of its structure, though it can copy the module. So
    such a structure travels as a pytree of zeros.
    """

    def __getstate__(self) -> dict[str, object]:
        return {name: _AsZeros(x) if _has_equinox(x) else x for name, x in vars(self).items()}


class _AsZeros(NamedTuple):
    tree: PyTreeDef

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return jax.tree.structure, (self.tree.unflatten([0] * self.tree.num_leaves),)


def _has_equinox(tree: object) -> bool:
    if not isinstance(tree, PyTreeDef) or (node := tree.node_data()) is None:
        return False
    return _is_equinox_class(node[0]) or any(map(_has_equinox, tree.children()))


@dataclasses.dataclass(frozen=True, eq=False)
class Form(HoldsStructures):
    """All of a model but its arrays.

    Attributes:
        tree: The pytree, down to its NNX objects.
        nodes: Which of that tree's leaves are NNX objects.
        has_modules: Whether any NNX object is more than a Variable.
        graph: The graph of the NNX objects.
        contents: The structure of `(the tree's other leaves, the graph's state)`.
        statics: The leaves of `contents` that are no arrays, by position.
        refs: The paths, in the graph's state, of the Variables that held a `jax.Ref`. In `graph`
            and `contents` they are plain Variables.
    """

    tree: PyTreeDef
    nodes: tuple[int, ...]
    has_modules: bool
    graph: "nnx.GraphDef[list[object]] | None"
    contents: PyTreeDef
    statics: dict[int, object]
    refs: frozenset[PlainPath] = frozenset()

    def join(self, arrays: Sequence[object]) -> PyTree:
        """A new model of this form. It has `jax.Ref`s again, unless it is traced or on the host."""
        given, count = iter(arrays), self.contents.num_leaves
        leaves = [self.statics[i] if i in self.statics else next(given) for i in range(count)]
        outer, state = self.contents.unflatten(leaves)
        if self.graph is not None:
            with freeing_cycles():
                if self.refs and not is_staging():
                    state = nnx.map_state(self._with_ref, state)
                merged = nnx.merge(self.graph, state, copy=True)
                for i in self.nodes:
                    outer[i] = merged.pop(0)
        return self.tree.unflatten(outer)

    def _with_ref(self, path: PlainPath, entry: nnx.Variable) -> nnx.Variable:
        is_ref = path in self.refs and isinstance(entry.get_raw_value(), jax.Array)
        return entry.copy(ref=True) if is_ref else entry

    def same_as(self, other: "Form") -> bool:
        """Whether the static parts are equal, as `jax.jit` would compare them."""

        def parts(form: Form) -> tuple[object, ...]:
            statics = {i: (type(value), value) for i, value in form.statics.items()}
            return form.tree, form.nodes, form.graph, form.contents, statics

        try:
            return bool(parts(self) == parts(other))
        except (TypeError, ValueError):  # A static field holds an array.
            return False

    def is_plain(self) -> bool:
        """Whether the model is containers and Variables alone, and so has no static fields."""

        def is_container(tree: PyTreeDef) -> bool:
            kind = (tree.node_data() or (list,))[0]
            is_known = issubclass(kind, Mapping | list | tuple | type(None))
            return is_known and all(map(is_container, tree.children()))

        return is_container(self.tree) and not self.has_modules


def form_and_leaves(model: PyTree) -> tuple[Form, list[Leaf]]:
    """The form of `model`, and its arrays in the order that `Form.join` takes them."""
    with_paths, tree = jax.tree.flatten_with_path(model, is_nnx)
    paths, outer = [plain_path(path) for path, _ in with_paths], [leaf for _, leaf in with_paths]
    nodes = tuple(i for i, leaf in enumerate(outer) if is_nnx(leaf))
    # Equinox keeps settings, such as a dropout rate, in Python floats.
    in_equinox = [
        is_equinox(part)
        for part in jax.tree.leaves(model, _is_nnx_or_equinox)
        for _ in jax.tree.leaves(part, is_nnx)
    ]
    found = [
        Leaf(path, leaf) if _is_array(leaf, () if is_setting else (float, complex)) else None
        for path, leaf, is_setting in zip(paths, outer, in_equinox, strict=True)
        if not is_nnx(leaf)
    ]
    graph = state = None
    with_refs: frozenset[PlainPath] = frozenset()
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
                    raise InvalidArgumentError(
                        f"The Variable {'/'.join(map(str, place))} shares its jax.Ref with another "
                        "Variable. To tie them, use one Variable in both places; to part them, use "
                        "nnx.clone."
                    )
                found += _leaves_of(entry, own[path], place, outer[nodes[number]])
    values, contents = jax.tree.flatten(([None if is_nnx(x) else x for x in outer], state))
    statics = {i: value for i, value in enumerate(values) if found[i] is None}
    has_modules = any(isinstance(outer[i], nnx.Pytree) for i in nodes)
    form = Form(tree, nodes, has_modules, graph, contents, statics, with_refs)
    return form, [leaf for leaf in found if leaf]


def _leaves_of(
    entry: PyTree, original: object, path: PlainPath, owner: object
) -> list[Leaf | None]:
    """What one entry of an NNX state holds. None stands for a leaf that is no array."""
    variable = original if isinstance(original, nnx.Variable) else None
    return [
        # The first key leads to the Variable's value.
        Leaf((*path, *plain_path(keys[1:])), value, variable, isinstance(owner, nnx.Module))
        if _is_array(value, (int, float, complex))
        else None
        for keys, value in jax.tree.leaves_with_path(entry)
    ]


def _is_array(value: object, numbers: tuple[type, ...]) -> bool:
    return is_array(value) or isinstance(value, (jax.ShapeDtypeStruct, *numbers))


def is_nnx(value: object) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def is_equinox(value: object) -> bool:
    return _is_equinox_class(type(value))


def _is_equinox_class(kind: type) -> bool:
    return any(base.__module__.partition(".")[0] == "equinox" for base in kind.__mro__)


def holds_nnx(tree: PyTree) -> bool:
    return any(map(is_nnx, jax.tree.leaves(tree, is_nnx)))


def _is_nnx_or_equinox(value: object) -> bool:
    return is_nnx(value) or is_equinox(value)


def plain_path(keys: KeyPath) -> PlainPath:
    """JAX's key path, as the keys themselves."""

    def plain(key: object) -> object:
        return next((getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)), key)

    return tuple(map(plain, keys))


def in_eval_mode(tree: PyTree) -> PyTree:
    """`tree`, with its modules in eval mode. NNX modules are changed in place."""

    def flag(keys: KeyPath, leaf: object) -> object:
        return True if plain_path(keys[-1:]) == ("inference",) and leaf is False else leaf

    def switch(node: object) -> object:
        if isinstance(node, nnx.Module):
            node.eval()
        # Equinox's own `inference_mode` fails on a model with an `inference` method.
        return jax.tree.map_with_path(flag, node) if is_equinox(node) else node

    return jax.tree.map(switch, tree, is_leaf=_is_nnx_or_equinox)
