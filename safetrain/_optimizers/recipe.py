"""A call of one of Optax's functions, remembered so that it can be compared and repeated."""

import collections
import functools
import inspect
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from safetrain._compile.cache import CACHE, ProgramHolder
from safetrain._compile.keys import Identity, Key, array_key, is_plain, is_readable, plain_key
from safetrain._optimizers.parts import (
    CallLayout,
    FromRecipe,
    Opaque,
    Parts,
    Splitter,
    in_library,
    library,
    recipe_of,
    stays_whole,
)
from safetrain._optimizers.snapshots import Snapshot, overwrite
from safetrain._types import Args, Function, Kwargs, PyTree

# These only ever scale or bound an array, so they can be arguments of the program, and a new value
# is not even traced. A new decay rate must be traced: `1 - b2` is taken in double precision.
_SCALES = frozenset({"learning_rate", "step_size", "weight_decay", "max_norm", "max_delta"})


class Recipe:
    """`callee(*args, **kwargs)`.

    Optax reads some arguments, such as a mask, on every step. So it is given the caller's own
    objects, and the copies that we compare and compile count only while those stay unchanged.

    Attributes:
        args, kwargs: The copies.
        upstream: The result of making the call on upstream's objects.
    """

    def __init__(self, callee: Function, args: Args, kwargs: Kwargs, upstream: object) -> None:
        self.callee, self.upstream = callee, upstream
        self._given = _canonical(to_upstream(callee), args, kwargs)
        self._snapshots = _snapshots([callee, *self._given[0], *self._given[1].values()])
        try:
            (self.args, self.kwargs), self._has_changed = _copy(self._given), False
            # `monitor` orders its state as its argument is ordered, and a flattened dict is sorted.
            if isinstance(self.kwargs.get("measures"), dict):
                self.kwargs["measures"] = collections.OrderedDict(self.kwargs["measures"])
        except (TypeError, ValueError):  # Such as a node that cannot be built again.
            (self.args, self.kwargs), self._has_changed = self._given, True

    def has_changed(self) -> bool:
        """Whether an argument has ever been seen changed in place, here or in an inner recipe."""
        if self._snapshots and not self._has_changed:
            self._has_changed = not all(each.is_current() for each in self._snapshots)
        return self._has_changed

    def __reduce__(self) -> tuple[object, ...]:
        state = self._given if self.has_changed() else None
        return _remake, (self.callee, self.args, self.kwargs), state

    def __setstate__(self, changed: tuple[Args, Kwargs]) -> None:
        """Repeat the change, which Optax sees only in the arguments that it has yet to read."""
        overwrite(self._given, changed)

    def __repr__(self) -> str:
        shown = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        callee = self.callee if isinstance(self.callee, FromRecipe) else self.callee.__name__
        return f"{callee}({', '.join(shown)})"

    @property
    def parts(self) -> Parts | None:
        """The call, split. None if its arguments have changed, or rule out compiling it."""
        return None if self.has_changed() else self.first_parts

    @functools.cached_property
    def first_parts(self) -> Parts | None:
        """`parts`, as they were before any argument was changed in place."""
        try:
            return self._split(self.callee)
        except (Opaque, TypeError, ValueError):  # Such as a dict whose keys cannot be sorted.
            return None

    def _split(self, callee: Function) -> Parts:
        split = Splitter()
        layouts = [split.settings(callee), *map(split.settings, self.args)]
        for name, value in self.kwargs.items():
            is_scale = name in _SCALES and is_plain(value) and (name != "weight_decay" or value)
            layouts.append(split.settings(value, (float,) if is_scale else ()))
        return split.parts(CallLayout(tuple(self.kwargs), *layouts))

    @functools.cached_property
    def programs(self) -> ProgramHolder:
        """Owns the programs that have run for this optimizer or schedule."""
        return CACHE.also_clear(ProgramHolder())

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


def _remake(callee: Function, args: Args, kwargs: Kwargs) -> Recipe:
    """Pickles name this function."""
    return Recipe(callee, args, kwargs, call_on_upstream(to_upstream(callee), args, kwargs))


def call_on_upstream(fn: Function, args: Args, kwargs: Kwargs) -> PyTree:
    """Call `fn` with upstream's objects in place of ours."""
    keywords = {name: to_upstream(value) for name, value in kwargs.items()}
    return fn(*to_upstream(args), **keywords)


def to_upstream(value: object) -> Any:
    """The upstream object that `value` stands for. A list or dict stays the caller's own."""
    if type(value) is tuple:
        return tuple(map(to_upstream, value))
    if in_library(value):
        return library[value]
    value = _unwrapped(value)
    recipe = recipe_of(value)
    if recipe is None:
        return value
    attribute = getattr(value, "attribute", None)
    return recipe.upstream if attribute is None else getattr(recipe.upstream, attribute)


def _unwrapped(leaf: Any) -> Any:
    """Our `MultiSteps` as the transformation that it holds. A subclass may override its steps."""
    return leaf.as_recipe_argument() if "as_recipe_argument" in vars(type(leaf)) else leaf


def _copy(node: PyTree) -> PyTree:
    """`node` in containers and NumPy arrays of our own. A plain dict keeps its order."""
    if type(node) in (list, tuple):
        return type(node)(map(_copy, node))
    if type(node) in (dict, collections.OrderedDict):
        return type(node)((name, _copy(item)) for name, item in node.items())
    if isinstance(node, np.ndarray):
        return np.array(node)
    if stays_whole(node) or jax.tree_util.all_leaves([node]) or node is None:
        return _unwrapped(node)
    return jax.tree.map(_copy, node, is_leaf=stays_whole)


def _snapshots(values: list[PyTree]) -> list[Snapshot]:
    """Snapshots of the `values` that can be changed in place, and of their recipes' arguments."""
    own = [Snapshot(value) for value in values]
    inner = (recipe_of(_unwrapped(leaf)) for each in own for leaf in each.leaves)
    inherited = [each for recipe in inner if recipe is not None for each in recipe._snapshots]
    return [each for each in own if each.can_change] + inherited


def _canonical(fn: Function, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments by name, in the signature's order, without those left at their default."""
    signature = inspect.signature(fn)
    parameters = signature.parameters
    if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters.values()):
        return args, dict(sorted(kwargs.items()))
    named = signature.bind(*args, **kwargs).arguments
    return (), {
        name: value
        for name, value in named.items()
        if value is not (default := parameters[name].default)
        and not (is_plain(value) and is_plain(default) and plain_key(value) == plain_key(default))
    }
