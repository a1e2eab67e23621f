"""A call of one of the library's functions, remembered so that it can be compared and repeated."""

import collections
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from safetrain._compile.keys import Identity, Key, is_plain, plain_key
from safetrain._compile.snapshot import array_key, snapshot
from safetrain._optimizers.parts import (
    Made,
    Opaque,
    Parts,
    Pure,
    Splitter,
    in_library,
    library,
    made_whole,
)

# These only ever scale or bound an array, so they can be arguments of the program, and a new value
# compiles nothing. Decay rates cannot: `1 - b2` must be taken in Python's double precision.
_SCALES = frozenset({"learning_rate", "step_size", "weight_decay", "max_norm", "max_delta"})


class Recipe:
    """`callee(*args, **kwargs)`, with its arguments as they were when it was called.

    Attributes:
        upstream: The result of making the call on upstream's objects.
    """

    def __init__(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any], upstream: Any):
        self.callee, self.upstream = callee, upstream
        self.args, self.kwargs = _frozen(_canonical(to_upstream(callee), args, kwargs))
        # Taken now: a schedule may read a configuration that the next trial changes.
        self._foreign = {
            id(leaf): (
                snapshot(leaf.fn) if isinstance(leaf, Pure) else (_same(leaf), snapshot(leaf))
            )
            for leaf in self._leaves()[0]
            if not (_is_data(leaf) or in_library(leaf) or _recipe_of(leaf))
        }

    def __reduce__(self) -> Any:
        return _remake, (self.callee, self.args, self.kwargs)

    def __repr__(self) -> str:
        shown = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        callee = self.callee if isinstance(self.callee, Made) else self.callee.__name__
        return f"{callee}({', '.join(shown)})"

    def _leaves(self) -> tuple[list[Any], Any]:
        return jax.tree.flatten((self.callee, self.args, self.kwargs), made_whole)

    @functools.cached_property
    def parts(self) -> Parts | None:
        """The call taken apart, or None if an argument rules out compiling it."""
        split = Splitter()
        try:
            layouts = [split.settings(self.callee), *map(split.settings, self.args)]
            for name, value in self.kwargs.items():
                scale = name in _SCALES and is_plain(value) and (name != "weight_decay" or value)
                layouts.append(split.settings(value, (float,) if scale else ()))
        except Opaque:
            return None
        return Parts(Key(tuple(self.kwargs), *layouts), split.arrays, split.callables)

    @functools.cached_property
    def key(self) -> Key:
        """Equal for calls with equal arguments."""
        leaves, structure = self._leaves()
        return Key(structure, *map(self._leaf_key, leaves))

    def _leaf_key(self, leaf: Any) -> Hashable:
        if id(leaf) in self._foreign:
            return self._foreign[id(leaf)]
        if is_plain(leaf):
            return plain_key(leaf)
        if _is_data(leaf):
            return Identity(leaf) if isinstance(leaf, jax.core.Tracer) else array_key(leaf)
        if in_library(leaf):
            return library[leaf]
        return _recipe_of(leaf).key, getattr(leaf, "attribute", None)


def _remake(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recipe:
    upstream = to_upstream(callee)(*to_upstream(args), **to_upstream(kwargs))
    return Recipe(callee, args, kwargs, upstream)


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


def _frozen(call: tuple[Any, dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
    def freeze(leaf: Any) -> Any:
        return leaf.copy() if type(leaf) is np.ndarray else _unwrapped(leaf)

    args, kwargs = _map(freeze, call)
    # `monitor` orders its state as its argument is ordered, and a flattened dict is sorted.
    if isinstance(kwargs.get("measures"), dict):
        kwargs["measures"] = collections.OrderedDict(kwargs["measures"])
    return args, kwargs


def _canonical(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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


def _is_data(leaf: Any) -> bool:
    return is_plain(leaf) or isinstance(leaf, jax.Array | np.ndarray)


def _same(leaf: Any) -> Hashable:
    # Each `obj.method` is a new object, equal to the others.
    return leaf if inspect.ismethod(leaf) else Identity(leaf)


def _recipe_of(leaf: Any) -> Any:
    if made_whole(leaf):
        return leaf.init.recipe
    return leaf.recipe if isinstance(leaf, Made) else None
