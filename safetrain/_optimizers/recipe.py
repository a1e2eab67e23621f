"""A call of one of the library's functions, remembered so that it can be compared and repeated."""

import collections
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from safetrain._compile import cache
from safetrain._compile.keys import Identity, Key, array_key, is_plain, is_readable, plain_key
from safetrain._optimizers.parts import (
    FromRecipe,
    Opaque,
    Parts,
    Splitter,
    in_library,
    is_our_transformation,
    library,
    stays_whole,
)
from safetrain._optimizers.snapshots import Snapshot, overwrite

# These only ever scale or bound an array, so they can be arguments of the program, and a new value
# is not even traced. Decay rates must be: `1 - b2` is taken in Python's double precision.
_SCALES = frozenset({"learning_rate", "step_size", "weight_decay", "max_norm", "max_delta"})


class Recipe:
    """`callee(*args, **kwargs)`.

    Optax reads some arguments, such as a mask, on every step. So it is given the caller's own, and
    the copies that we compare and compile count only for as long as those stay unchanged.

    Attributes:
        args, kwargs: The copies.
        upstream: The result of making the call on upstream's objects.
    """

    def __init__(
        self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any], upstream: Any = None
    ) -> None:
        self.callee = callee
        if upstream is None:
            upstream = to_upstream(callee)(*to_upstream(args), **keywords_to_upstream(kwargs))
        self.upstream = upstream
        self._given = canonical(to_upstream(callee), args, kwargs)
        self._snapshots = _snapshots([callee, *self._given[0], *self._given[1].values()])
        try:
            (self.args, self.kwargs), self._has_changed = _frozen(self._given), False
        except (TypeError, ValueError):  # Such as a node that cannot be built again.
            (self.args, self.kwargs), self._has_changed = self._given, True

    def has_changed(self) -> bool:
        """Whether an argument has ever been seen changed in place, here or in an inner recipe."""
        if self._snapshots and not self._has_changed:
            self._has_changed = not all(each.is_current() for each in self._snapshots)
        return self._has_changed

    def __reduce__(self) -> Any:
        state = self._given if self.has_changed() else None
        return _remake, (self.callee, self.args, self.kwargs), state

    def __setstate__(self, changed: Any) -> None:
        """Repeat the change, which Optax sees only in the arguments that it has yet to read."""
        overwrite(self._given, changed)

    def __repr__(self) -> str:
        shown = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        callee = self.callee if isinstance(self.callee, FromRecipe) else self.callee.__name__
        return f"{callee}({', '.join(shown)})"

    @property
    def parts(self) -> Parts | None:
        """None if its arguments rule out compiling it."""
        return None if self.has_changed() else self.first_parts

    @functools.cached_property
    def first_parts(self) -> Parts | None:
        return take_apart(self.callee, self.args, self.kwargs)

    @functools.cached_property
    def programs(self) -> cache.Holder:
        """Those that calls of its result have run."""
        holder = cache.Holder()
        cache.register_user(holder)
        return holder

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for calls with equal plain data. A call with anything else equals only itself.

        Even the same callable makes two optimizers unequal: it may read another configuration by
        the time that the second is traced.
        """
        parts = self.first_parts
        if parts is None or parts.callables:
            return Identity(self)
        if not all(is_plain(x) or is_readable(x) for x in parts.arrays):
            return Identity(self)
        values = [plain_key(x) if is_plain(x) else array_key(x) for x in parts.arrays]
        return Key(parts.layout, *values)


def take_apart(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Parts | None:
    """The parts of a call, or None if an argument rules out compiling it."""
    split = Splitter()
    try:
        layouts = [split.settings(callee), *map(split.settings, args)]
        for name, value in kwargs.items():
            scale = name in _SCALES and is_plain(value) and (name != "weight_decay" or value)
            layouts.append(split.settings(value, (float,) if scale else ()))
    except (Opaque, TypeError, ValueError):  # Such as a dict whose keys cannot be sorted.
        return None
    return split.parts(Key(tuple(kwargs), *layouts))


def _remake(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recipe:
    """Pickles name this function."""
    return Recipe(callee, args, kwargs)


def to_upstream(value: Any) -> Any:
    """The upstream object that `value` stands for. A list or dict stays the caller's own."""
    if type(value) is tuple:
        return tuple(map(to_upstream, value))
    if in_library(value):
        return library[value]
    value = _unwrapped(value)
    recipe = _recipe_of(value)
    if recipe is None:
        return value
    attribute = getattr(value, "attribute", None)
    return recipe.upstream if attribute is None else getattr(recipe.upstream, attribute)


def keywords_to_upstream(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: to_upstream(value) for name, value in kwargs.items()}


def _unwrapped(leaf: Any) -> Any:
    """Our `MultiSteps` as the transformation that it holds. A subclass may override its steps."""
    return leaf.as_recipe_argument() if "as_recipe_argument" in vars(type(leaf)) else leaf


def _map(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Map over plain containers. Unlike `jax.tree.map`, this keeps the order of a dict."""
    if type(tree) in (list, tuple):
        return type(tree)(_map(fn, item) for item in tree)
    if type(tree) in (dict, collections.OrderedDict):
        return type(tree)((name, _map(fn, item)) for name, item in tree.items())
    return fn(tree)


def _frozen(call: tuple[Any, dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
    """`call` in containers and NumPy arrays of our own."""

    def freeze(node: Any) -> Any:
        if isinstance(node, np.ndarray):
            return np.array(node)
        if stays_whole(node) or jax.tree_util.all_leaves([node]) or node is None:
            return _unwrapped(node)
        return jax.tree.map(freeze, node, is_leaf=stays_whole)

    args, kwargs = _map(freeze, call)
    # `monitor` orders its state as its argument is ordered, and a flattened dict is sorted.
    if isinstance(kwargs.get("measures"), dict):
        kwargs["measures"] = collections.OrderedDict(kwargs["measures"])
    return args, kwargs


def _snapshots(values: list[Any]) -> list[Snapshot]:
    """Of those `values` that can be changed in place, and of their own recipes' arguments."""
    own = [Snapshot(value) for value in values]
    inner = (_recipe_of(_unwrapped(leaf)) for each in own for leaf in each.leaves)
    inherited = [each for recipe in inner if recipe is not None for each in recipe._snapshots]
    return [each for each in own if each.can_change] + inherited


def canonical(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments by name, in the signature's order, without those left at their default."""
    signature = inspect.signature(fn)
    if any(
        p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        for p in signature.parameters.values()
    ):
        return args, dict(sorted(kwargs.items()))
    named = signature.bind(*args, **kwargs).arguments
    return (), {
        name: value
        for name, value in named.items()
        if value is not (default := signature.parameters[name].default)
        and not (is_plain(value) and is_plain(default) and plain_key(value) == plain_key(default))
    }


def _recipe_of(leaf: Any) -> Any:
    if is_our_transformation(leaf):
        return leaf.init.recipe
    return leaf.recipe if isinstance(leaf, FromRecipe) else None
