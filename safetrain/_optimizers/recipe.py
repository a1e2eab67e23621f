"""A call of one of the library's functions, remembered so that it can be compared and repeated."""

import collections
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
import optax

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

# These only ever scale or bound an array, so they can be arguments of the program, and a new value
# is not even traced. Decay rates must be: `1 - b2` is taken in Python's double precision.
_SCALES = frozenset({"learning_rate", "step_size", "weight_decay", "max_norm", "max_delta"})


class Recipe:
    """`callee(*args, **kwargs)`, with its arguments as they were when it was called.

    Attributes:
        upstream: The result of making the call on upstream's objects.
    """

    def __init__(
        self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any], upstream: Any = None
    ) -> None:
        self.callee = callee
        copied: list[object] = []
        self.args, self.kwargs = frozen(canonical(to_upstream(callee), args, kwargs), copied)
        # Upstream's closures read their arguments later. They must read what we compare.
        if upstream is None or copied:
            upstream = to_upstream(callee)(*to_upstream(self.args), **to_upstream(self.kwargs))
        self.upstream = upstream

    def __reduce__(self) -> Any:
        return _remake, (self.callee, self.args, self.kwargs)

    def __repr__(self) -> str:
        shown = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        callee = self.callee if isinstance(self.callee, FromRecipe) else self.callee.__name__
        return f"{callee}({', '.join(shown)})"

    @functools.cached_property
    def parts(self) -> Parts | None:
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
        parts = self.parts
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
    except Opaque:
        return None
    return split.parts(Key(tuple(kwargs), *layouts))


def _remake(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recipe:
    """Pickles name this function."""
    return Recipe(callee, args, kwargs)


def to_upstream(tree: Any) -> Any:
    """`tree` with each of our objects replaced by the upstream one that it stands for."""

    def convert(leaf: Any) -> Any:
        if in_library(leaf):
            return library[leaf]
        leaf = _unwrapped(leaf)
        recipe = _recipe_of(leaf)
        if recipe is None:
            return leaf
        attribute = getattr(leaf, "attribute", None)
        return recipe.upstream if attribute is None else getattr(recipe.upstream, attribute)

    return _map(convert, tree)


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


def frozen(call: tuple[Any, dict[str, Any]], copied: list[object]) -> tuple[Any, dict[str, Any]]:
    """`call` in containers and NumPy arrays of our own. `copied` gets what `_map` would share."""

    def freeze(node: Any) -> Any:
        if isinstance(node, np.ndarray):
            copied.append(node)
            return np.array(node)
        if stays_whole(node) or jax.tree_util.all_leaves([node]) or node is None:
            return _unwrapped(node)
        if not isinstance(node, optax.GradientTransformation):
            copied.append(node)
        return jax.tree.map(freeze, node, is_leaf=stays_whole)

    args, kwargs = _map(freeze, call)
    # `monitor` orders its state as its argument is ordered, and a flattened dict is sorted.
    if isinstance(kwargs.get("measures"), dict):
        kwargs["measures"] = collections.OrderedDict(kwargs["measures"])
    return args, kwargs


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
