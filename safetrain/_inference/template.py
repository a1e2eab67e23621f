"""A predictor's model without its weights, and how the two are put together."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from safetrain._nnx.form import Form, Leaf, take_apart
from safetrain._nnx.optional import nnx
from safetrain._support import difference, is_array, refuse_masked, type_name
from safetrain.errors import InvalidArgumentError

Name = tuple[str, ...]
Named = dict[Name, Any]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    """Equal to another if the same weights would give the same model.

    Attributes:
        names: Of the leaves that `form` takes.
        integers: The Python integers among them, which stay Python values.
    """

    form: Form
    names: tuple[Name, ...]
    integers: Named

    def join(self, weights: Named) -> Any:
        return self.form.join([weights.get(name, self.integers.get(name)) for name in self.names])

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Template)
            and (self.names, repr(self.integers)) == (other.names, repr(other.integers))
            and self.form.same_as(other.form)
        )

    def __hash__(self) -> int:
        return len(self.names)


def split(variables: Any) -> tuple[Template, Named]:
    form, leaves = take_apart(variables)
    named = {name: leaf.value for name, leaf in _by_name(leaves).items()}
    for name, value in named.items():
        refuse_masked(value, "/".join(("variables", *name)))
    integers = {name: value for name, value in named.items() if isinstance(value, int)}
    weights = {name: value for name, value in named.items() if name not in integers}
    return Template(form, tuple(named), integers), weights


def random_state(variables: Any) -> set[Name]:
    """The names of the keys and counts of its NNX random streams."""
    named = _by_name(take_apart(variables)[1])
    return {name for name, leaf in named.items() if isinstance(leaf.variable, nnx.RngState)}


def _by_name(leaves: list[Leaf]) -> dict[Name, Leaf]:
    named = {tuple(map(str, leaf.path)): leaf for leaf in leaves}
    if len(named) < len(leaves):  # A custom node may give its children one key.
        named = {(*map(str, leaf.path), str(i)): leaf for i, leaf in enumerate(leaves)}
    return named


def split_update(variables: Any, old: Template, types: dict[str, str]) -> tuple[Template, Named]:
    """Like `split`, for new weights that must have those `types`.

    Plain containers, such as a module's state, have no static fields. If either side is made of
    those, the weights go into the old form, which is the one that the model expects.
    """
    new, weights = split(variables)
    problem = difference(types, types_of(weights))
    was_plain, is_plain = _is_plain(old.form), _is_plain(new.form)
    if problem is None and (was_plain != is_plain or (is_plain and not new.form.statics)):
        if new.integers.keys() != old.integers.keys() or _has_other_statics(new.form, old.form):
            problem = "their Python values differ"
        new = dataclasses.replace(old, integers=new.integers)
    if problem is not None:
        raise InvalidArgumentError(
            f"The new weights do not match the model's: {problem}. Pass weights with the "
            "same tree, shapes and dtypes, or make a new predictor. The old ones still work."
        )
    return new, weights


def types_of(weights: Named) -> dict[str, str]:
    return {
        "/".join(name) or "the array": type_name(x if is_array(x) else jax.typeof(x))
        for name, x in weights.items()
    }


def _is_plain(form: Form) -> bool:
    """Whether it is made of containers and Variables alone."""

    def is_container(tree: Any) -> bool:
        kind = (tree.node_data() or (list,))[0]
        is_known = issubclass(kind, Mapping | list | tuple | type(None))
        return is_known and all(map(is_container, tree.children()))

    return is_container(form.tree) and not form.has_modules


def _has_other_statics(new: Form, old: Form) -> bool:
    return bool(new.statics) and list(new.statics.values()) != list(old.statics.values())
