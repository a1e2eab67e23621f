"""Take arguments apart into a hashable layout, arrays and callables, and put them together.

This alone decides when two calls of Optax are the same. Equal layouts run the same program, and two
optimizers are equal if their arrays are too and neither holds a callable of the user's.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from safetrain._compile.keys import Key, is_plain, plain_key


class Opaque(Exception):
    """An argument is of a kind that only un-jitted code can be trusted with."""


class Pure:
    """A callable whose owner promises that it depends on its arguments alone."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


class FromRecipe:
    """A callable that one of the library's functions returned, or an attribute of its result."""

    recipe: Any
    attribute: str | None


library: dict[Any, Any] = {}
"""The library's public functions, ours and upstream's, each to the function that does the work."""


def in_library(value: Any) -> bool:
    return callable(value) and type(value).__hash__ is object.__hash__ and value in library


def is_our_transformation(value: Any) -> bool:
    """Whether `value` is one of our transformations, with neither function replaced."""
    if not isinstance(value, optax.GradientTransformation):
        return False
    init, update = value
    return (
        isinstance(init, FromRecipe)
        and isinstance(update, FromRecipe)
        and init.recipe is update.recipe
        and (init.attribute, update.attribute) == ("init", "update")
        and type(value) is type(init.recipe.upstream)
    )


# What a layout records of each leaf.
ARRAY = ("array",)
PURE = ("pure",)
_FIXED, _CALLABLE, _LIBRARY, _RECIPE = "fixed", "callable", "library", "recipe"
_UNKNOWN_DEFAULT = object()


class Parts(NamedTuple):
    """A pytree, taken apart. The layout holds none of the user's arrays or callables."""

    layout: Key
    arrays: list[Any]
    callables: list[Any]
    has_numpy: bool


class Splitter:
    """Gathers the parts of several trees, in order."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.callables: list[Any] = []
        self.has_numpy = False

    def parts(self, layout: Key) -> Parts:
        return Parts(layout, self.arrays, self.callables, self.has_numpy)

    def data(self, tree: Any) -> Hashable:
        """The layout of per-step data, whose numbers may change on every step."""
        leaves, structure = jax.tree_util.tree_flatten(tree)
        if are_arrays(leaves):
            self.arrays += leaves
            return structure, None
        return structure, tuple(self._leaf(leaf, (int, float, complex), False) for leaf in leaves)

    def settings(
        self, tree: Any, varying: tuple[type, ...] = (), defaults: bool = True
    ) -> Hashable:
        """The layout of a tree that may hold callables. Only `varying` numbers count as arrays."""
        leaves, structure = jax.tree_util.tree_flatten(tree, stays_whole)
        return structure, tuple(self._leaf(leaf, varying, defaults) for leaf in leaves)

    def _leaf(self, leaf: Any, varying: tuple[type, ...], defaults: bool) -> Hashable:
        number = leaf.item() if isinstance(leaf, np.number) else leaf
        varies = type(number) in varying and not (type(number) is int and abs(number) >= 2**31)
        if isinstance(leaf, jax.Array) or _is_numeric(leaf) or varies:
            self.arrays.append(leaf)
            self.has_numpy |= isinstance(leaf, np.ndarray)
            return ARRAY
        if is_plain(leaf):
            return _FIXED, plain_key(leaf), _Carried(leaf)
        if in_library(leaf):
            return _LIBRARY, library[leaf]
        if isinstance(leaf, FromRecipe) or is_our_transformation(leaf):
            source = leaf if isinstance(leaf, FromRecipe) else leaf.init
            parts = source.recipe.parts
            if parts is None:
                raise Opaque
            self.arrays += parts.arrays
            self.callables += parts.callables
            self.has_numpy |= parts.has_numpy
            return _RECIPE, parts.layout, source.attribute if source is leaf else None
        # Optax tells stateful schedules and masks from functions by more than calling them.
        if not callable(leaf) or hasattr(leaf, "init") or not jax.tree_util.all_leaves([leaf]):
            raise Opaque
        self.callables.append(leaf)
        return PURE if isinstance(leaf, Pure) else (_CALLABLE, _signature(leaf, defaults))


def are_arrays(leaves: list[Any]) -> bool:
    return all(issubclass(kind, jax.Array | jax.core.Tracer) for kind in set(map(type, leaves)))


def _is_numeric(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and leaf.dtype.kind in "biufcV"


def stays_whole(node: Any) -> bool:
    """Whether `node` is one argument, even if it is also a pytree."""
    return callable(node) or is_our_transformation(node)


class _Carried:
    """Carries a value through a layout without taking part in comparisons."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


def _signature(fn: Any, defaults: bool) -> Hashable:
    """Optax reads signatures: to route keywords to `value_fn`, and to inject a factory's."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return None
    kept = [
        p if p.default is p.empty or (defaults and is_plain(p.default)) else
        p.replace(default=_UNKNOWN_DEFAULT)
        for p in parameters
    ]  # fmt: skip
    key = tuple((p.name, p.kind, plain_key(p.default)) for p in kept)
    return key, _Carried(kept)


def join(layout: Any, arrays: Iterator[Any], callables: Iterator[Any]) -> Any:
    """The tree that `layout` describes, with upstream's objects in place of ours."""
    structure, kinds = layout
    if kinds is None:
        return structure.unflatten([next(arrays) for _ in range(structure.num_leaves)])
    return structure.unflatten([_join_leaf(kind, arrays, callables) for kind in kinds])


def _join_leaf(kind: Any, arrays: Iterator[Any], callables: Iterator[Any]) -> Any:
    if kind == ARRAY:
        return next(arrays)
    if kind[0] == _FIXED:
        return kind[2].value
    if kind[0] == _LIBRARY:
        return kind[1]
    if kind[0] == _RECIPE:
        built = join_call(kind[1], arrays, callables)()
        return built if kind[2] is None else getattr(built, kind[2])
    fn = next(callables)
    if kind != PURE and kind[1] is not None and isinstance(fn, StandIn):
        fn.__signature__ = inspect.Signature(kind[1][1].value)
    return fn


def join_call(
    layout: Key, arrays: Iterator[Any], callables: Iterator[Any]
) -> functools.partial[Any]:
    """The call whose layout is `Key(keyword_names, callee, *arguments)`, ready to be made."""
    names, *layouts = layout.parts
    callee, *values = (join(part, arrays, callables) for part in layouts)
    positional = len(values) - len(names)
    keywords = dict(zip(names, values[positional:], strict=True))
    return functools.partial(callee, *values[:positional], **keywords)


def structures_in(layout: Any) -> Iterator[Any]:
    """The pytree structures in a layout, or in a list of layouts."""
    if isinstance(layout, jax.tree_util.PyTreeDef):
        yield layout
    elif isinstance(layout, Key | tuple | list):
        for part in layout.parts if isinstance(layout, Key) else layout:
            yield from structures_in(part)


class StandIn:
    """Takes a user's callable's place, and passes its calls to `handle(self, args, kwargs)`."""

    __signature__: inspect.Signature

    def __init__(self, original: Any, handle: Callable[..., Any]) -> None:
        self.original, self._handle = original, handle

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handle(self, args, kwargs)
