"""A predictor's model without its weights, and how the two are put together."""

import dataclasses

import jax

from safetrain._models.form import Form, Leaf, form_and_leaves
from safetrain._support import difference, is_array, refuse_masked, type_name
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError

WeightName = tuple[str, ...]
Weights = dict[WeightName, jax.typing.ArrayLike]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    """A model without its weights. Two are equal if the same weights give the same model.

    Attributes:
        names: Of the leaves that `form` takes.
        integers: The Python integers among those leaves, which stay Python values.
    """

    form: Form
    names: tuple[WeightName, ...]
    integers: dict[WeightName, int]

    def join(self, weights: Weights) -> PyTree:
        return self.form.join([weights.get(name, self.integers.get(name)) for name in self.names])

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Template)
            and (self.names, repr(self.integers)) == (other.names, repr(other.integers))
            and self.form.same_as(other.form)
        )

    def __hash__(self) -> int:
        return len(self.names)


def split(variables: PyTree) -> tuple[Template, Weights]:
    form, leaves = form_and_leaves(variables)
    named = {name: leaf.value for name, leaf in _by_name(leaves).items()}
    for name, value in named.items():
        refuse_masked(value, "/".join(("variables", *name)))
    integers = {name: value for name, value in named.items() if isinstance(value, int)}
    weights = {name: value for name, value in named.items() if name not in integers}
    return Template(form, tuple(named), integers), weights


def random_state(variables: PyTree) -> set[WeightName]:
    """The names of the keys and counts of the random streams in `variables`."""
    named = _by_name(form_and_leaves(variables)[1])
    return {name for name, leaf in named.items() if leaf.is_random_state}


def _by_name(leaves: list[Leaf]) -> dict[WeightName, Leaf]:
    named = {tuple(map(str, leaf.path)): leaf for leaf in leaves}
    if len(named) < len(leaves):  # A custom node may give its children one key.
        named = {(*map(str, leaf.path), str(i)): leaf for i, leaf in enumerate(leaves)}
    return named


def split_update(
    variables: PyTree, old: Template, types: dict[str, str]
) -> tuple[Template, Weights]:
    """Like `split`, for new weights that must have those `types`.

    Plain containers, such as a module's state, have no static fields. If either side is made of
    those, the weights go into the old form, which is the one that the model expects.
    """
    new, weights = split(variables)
    problem = difference(types, types_of(weights))
    was_plain, is_plain = old.form.is_plain(), new.form.is_plain()
    if problem is None and (was_plain != is_plain or (is_plain and not new.form.statics)):
        statics, old_statics = list(new.form.statics.values()), list(old.form.statics.values())
        if new.integers.keys() != old.integers.keys() or (statics and statics != old_statics):
            problem = "their Python values differ"
        new = dataclasses.replace(old, integers=new.integers)
    if problem is not None:
        raise InvalidArgumentError(
            f"The new weights do not match the model's: {problem}. Pass weights with the "
            "same tree, shapes and dtypes, or make a new predictor. The old ones still work."
        )
    return new, weights


def types_of(weights: Weights) -> dict[str, str]:
    return {
        "/".join(name) or "the array": type_name(x if is_array(x) else jax.typeof(x))
        for name, x in weights.items()
    }
