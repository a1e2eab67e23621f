"""Split a call of Optax into a hashable layout, arrays and callables, and join those again.

This alone decides when two calls of Optax are the same. Equal layouts run the same program, and two
optimizers are equal if their arrays are too and neither holds a callable of the user's.
"""

import dataclasses
import functools
import inspect
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
import optax
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from safetrain._compile.keys import Key, is_plain, plain_key
from safetrain._types import Function, PyTree

if TYPE_CHECKING:
    from safetrain._optimizers.recipe import Recipe

library: dict[object, Function] = {}
"""Optax's public functions and our versions of them, each to the function that does the work."""

_ARRAY_TYPES = jax.Array, jax.core.Tracer
_UNKNOWN_DEFAULT = object()


class Opaque(Exception):
    """An argument is of a kind that only un-jitted code can be trusted with."""


class Pure:
    """A callable whose owner promises that it depends on its arguments alone."""

    def __init__(self, fn: Function) -> None:
        self.fn = fn

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.fn(*args, **kwargs)


class StandIn(functools.partial[object]):
    """Takes the place of a user's callable. Joining a layout gives it that callable's signature."""


class FromRecipe:
    """A callable that a function in `library` returned, or the `attribute` of what it returned."""

    recipe: "Recipe"
    attribute: str | None = None


def in_library(value: object) -> bool:
    return callable(value) and type(value).__hash__ is object.__hash__ and value in library


def recipe_of(value: object) -> "Recipe | None":
    """What made a function of ours, or a transformation of ours with neither function replaced."""
    if not isinstance(value, optax.GradientTransformation):
        return value.recipe if isinstance(value, FromRecipe) else None
    init, update = value
    if not (isinstance(init, FromRecipe) and isinstance(update, FromRecipe)):
        return None
    if init.recipe is not update.recipe or (init.attribute, update.attribute) != ("init", "update"):
        return None
    return init.recipe if type(value) is type(init.recipe.upstream) else None


def stays_whole(node: object) -> bool:
    """Whether `node` is one argument, even if it is also a pytree."""
    return callable(node) or recipe_of(node) is not None


def are_arrays(leaves: list[object]) -> bool:
    return all(issubclass(kind, _ARRAY_TYPES) for kind in set(map(type, leaves)))


@dataclasses.dataclass(frozen=True)
class _Constant:
    """A leaf that is plain data, such as a string or a decay rate."""

    key: Hashable
    value: object = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class _UsersCallable:
    """A leaf that is a user's callable. All that have one signature are alike."""

    key: Hashable
    parameters: list[inspect.Parameter] | None = dataclasses.field(compare=False)


class _LibraryFunction(NamedTuple):
    """A leaf that is one of Optax's public functions."""

    function: Function


class _Built(NamedTuple):
    """A leaf that `call` returned, such as a schedule, or the `attribute` of what it returned."""

    call: "CallLayout"
    attribute: str | None


_LeafLayout: TypeAlias = Literal["array"] | _Constant | _UsersCallable | _LibraryFunction | _Built


class TreeLayout(NamedTuple):
    """A pytree without its arrays and callables. `leaves` is None if they are all JAX arrays."""

    structure: PyTreeDef
    leaves: tuple[_LeafLayout, ...] | None

    def join(self, arrays: Iterator[ArrayLike], callables: Iterator[Function]) -> PyTree:
        """The tree, with upstream's objects in place of ours. It takes only the items it needs."""
        if self.leaves is None:
            values: list[object] = [next(arrays) for _ in range(self.structure.num_leaves)]
        else:
            values = [_join_leaf(leaf, arrays, callables) for leaf in self.leaves]
        return self.structure.unflatten(values)


class CallLayout(Key):
    """The names of a call's keywords, then the `TreeLayout` of its callee and of each argument."""

    __slots__ = ()

    def join(
        self, arrays: Iterator[ArrayLike], callables: Iterator[Function]
    ) -> functools.partial[Any]:
        """The call, ready to be made."""
        names, *layouts = self.parts
        callee, *values = (layout.join(arrays, callables) for layout in layouts)
        positional = len(values) - len(names)
        keywords = dict(zip(names, values[positional:], strict=True))
        return functools.partial(callee, *values[:positional], **keywords)


def _join_leaf(
    leaf: _LeafLayout, arrays: Iterator[ArrayLike], callables: Iterator[Function]
) -> object:
    match leaf:
        case "array":
            return next(arrays)
        case _Constant(value=value) | _LibraryFunction(function=value):
            return value
        case _Built(call, attribute):
            built = call.join(arrays, callables)()
            return built if attribute is None else getattr(built, attribute)
        case _UsersCallable(parameters=parameters):
            fn = next(callables)
            if parameters is not None and isinstance(fn, StandIn):
                vars(fn)["__signature__"] = inspect.Signature(parameters)
            return fn


def structures_in(layout: object) -> Iterator[PyTreeDef]:
    """The pytree structures in a layout, or in a tuple of layouts."""
    if isinstance(layout, PyTreeDef):
        yield layout
    elif isinstance(layout, CallLayout | tuple):
        for part in layout.parts if isinstance(layout, CallLayout) else layout:
            yield from structures_in(part)


class Parts(NamedTuple):
    """A call, split. `has_numpy` says whether a NumPy array is among `arrays`."""

    layout: CallLayout
    arrays: list[ArrayLike]
    callables: list[Function]
    has_numpy: bool

    def call_with(self, callables: list[Function]) -> PyTree:
        """Make the call on upstream's objects, with `callables` in place of its own."""
        return self.layout.join(iter(self.arrays), iter(callables))()


class Splitter:
    """Gives the layouts of several trees, and gathers their arrays and callables in order."""

    def __init__(self) -> None:
        self.arrays: list[ArrayLike] = []
        self.callables: list[Function] = []
        self.has_numpy = False

    def add(self, parts: Parts) -> None:
        self.arrays += parts.arrays
        self.callables += parts.callables
        self.has_numpy |= parts.has_numpy

    def parts(self, layout: CallLayout) -> Parts:
        return Parts(layout, self.arrays, self.callables, self.has_numpy)

    def data(self, tree: PyTree) -> TreeLayout:
        """The layout of per-step data, whose numbers may change on every step."""
        leaves, structure = jax.tree_util.tree_flatten(tree)
        if are_arrays(leaves):
            self.arrays += leaves
            return TreeLayout(structure, None)
        layouts = [self._leaf(leaf, (int, float, complex), False) for leaf in leaves]
        return TreeLayout(structure, tuple(layouts))

    def settings(
        self, tree: PyTree, varying: tuple[type, ...] = (), keeps_defaults: bool = True
    ) -> TreeLayout:
        """The layout of a tree that may hold callables.

        Args:
            varying: The types of the numbers that count as arrays. Others are constants.
            keeps_defaults: Whether the plain defaults in a callable's signature are in the layout.
        """
        leaves, structure = jax.tree_util.tree_flatten(tree, stays_whole)
        layouts = [self._leaf(leaf, varying, keeps_defaults) for leaf in leaves]
        return TreeLayout(structure, tuple(layouts))

    def _leaf(self, leaf: Any, varying: tuple[type, ...], keeps_defaults: bool) -> _LeafLayout:
        number = leaf.item() if isinstance(leaf, np.number) else leaf
        varies = type(number) in varying and not (type(number) is int and abs(number) >= 2**31)
        is_numpy = type(leaf) is np.ndarray and leaf.dtype.kind in "biufcV"
        if isinstance(leaf, jax.Array) or is_numpy or varies:
            self.arrays.append(leaf)
            self.has_numpy |= is_numpy
            return "array"
        if is_plain(leaf):
            return _Constant(plain_key(leaf), leaf)
        if in_library(leaf):
            return _LibraryFunction(library[leaf])
        if (recipe := recipe_of(leaf)) is not None:
            if (parts := recipe.parts) is None:
                raise Opaque
            self.add(parts)
            return _Built(parts.layout, getattr(leaf, "attribute", None))
        # Optax tells stateful schedules and masks from functions by more than calling them.
        if not callable(leaf) or hasattr(leaf, "init") or not jax.tree_util.all_leaves([leaf]):
            raise Opaque
        self.callables.append(leaf)
        return _by_signature(leaf, keeps_defaults)


def _by_signature(fn: Function, keeps_defaults: bool) -> _UsersCallable:
    """Optax reads signatures: to route keywords to `value_fn`, and to inject a factory's."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return _UsersCallable(None, None)
    for index, each in enumerate(parameters):
        if each.default is not each.empty and not (keeps_defaults and is_plain(each.default)):
            parameters[index] = each.replace(default=_UNKNOWN_DEFAULT)
    key = tuple((each.name, each.kind, plain_key(each.default)) for each in parameters)
    return _UsersCallable(key, parameters)
