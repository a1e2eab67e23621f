"""Our versions of Optax's functions, and of the transformations and functions that they return."""

import functools
import inspect
from collections.abc import Callable, Container, Hashable
from typing import Any, ParamSpec, Self, TypeVar

import jax
import optax
from jax.tree_util import PyTreeDef

from safetrain._compile.eager import run_eagerly
from safetrain._compile.keys import is_plain
from safetrain._compile.report import recompiles
from safetrain._compile.weak_trees import holds_objects
from safetrain._jax.settings import jit_is_disabled
from safetrain._jax.traces import is_staging
from safetrain._optimizers import runner
from safetrain._optimizers.initial_state import settled
from safetrain._optimizers.parts import (
    CallLayout,
    FromRecipe,
    Opaque,
    Parts,
    Splitter,
    are_arrays,
    in_library,
    library,
)
from safetrain._optimizers.recipe import Recipe, call_on_upstream, to_upstream
from safetrain._types import Args, Kwargs, PyTree

_P = ParamSpec("_P")
_T = TypeVar("_T")

# A Python number may be an axis or get double precision, so a program needs a trace for each value.
# That is worth it only for these utilities, whose loop or branch Optax traces on every call anyway.
_WITH_CONTROL_FLOW = frozenset(
    {
        "ctc_loss",
        "ctc_loss_with_forward_probs",
        "matrix_inverse_pth_root",
        "nnls",
        "periodic_update",
        "power_iteration",
        "projection_l1_ball",
    }
)
# The numbers that those utilities put straight into an array operation, and so need no trace.
_OPERANDS = frozenset({"steps", "update_period", "scale", "L"})
_signature = functools.cache(inspect.signature)


def library_function(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    """Our version of `fn`, which must depend on nothing but its arguments."""

    @functools.wraps(fn, updated=())
    def ours(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return _call(ours, fn, args, kwargs)

    library[ours] = library[fn] = fn
    return ours


def _call(
    callee: Callable[..., object], fn: Callable[..., object], args: Args, kwargs: Kwargs
) -> Any:
    """Call `fn`, of which `callee` is our version. Only the result tells if it is a factory."""

    def plain_call() -> object:
        result = call_on_upstream(fn, args, kwargs)
        if isinstance(result, optax.GradientTransformation):
            recipe = Recipe(callee, args, kwargs, result)
            return type(result)(Init(recipe), Update(recipe))
        if callable(result) and jax.tree_util.all_leaves([result]):
            given = any(result is arg for arg in (*args, *kwargs.values()))
            return result if given else ReturnedFunction(Recipe(callee, args, kwargs, result))
        return result

    if is_staging() or jit_is_disabled():
        return plain_call()
    parts = _split_utility(callee, fn, args, kwargs)
    if parts is not None and not parts.callables:
        owner = callee.recipe.programs if isinstance(callee, FromRecipe) else None
        return runner.run(parts, plain_call, owner)[0]
    return runner.after_reading((args, kwargs), run_eagerly(plain_call))


def _split_utility(
    callee: object, fn: Callable[..., object], args: Args, kwargs: Kwargs
) -> Parts | None:
    """The parts of a call on JAX arrays. A NumPy array may get double precision, so it has none."""
    numbers: set[str] = set()
    if in_library(fn) and getattr(fn, "__name__", None) in _WITH_CONTROL_FLOW:
        try:
            args, kwargs = (), _signature(fn).bind(*args, **kwargs).arguments
        except TypeError:
            return None
        numbers = {name for name, value in kwargs.items() if is_plain(value)}
    others = [value for name, value in kwargs.items() if name not in numbers]
    leaves = jax.tree_util.tree_leaves((args, others))
    if not leaves or not are_arrays(leaves):
        return None
    return _split_call(callee, args, kwargs, fixed=numbers - _OPERANDS)


def _split_call(
    callee: object, args: Args, kwargs: Kwargs, fixed: Container[str] = ()
) -> Parts | None:
    """The parts of a call. Its numbers count as arrays, except in the keywords named in `fixed`."""
    split = Splitter()
    try:
        layouts = [split.settings(callee), *map(split.data, args)]
        for name, value in kwargs.items():
            # An Equinox model is callable too, but as `params` or `grad` it is data.
            is_function = callable(value) and name not in ("updates", "params", "grad")
            is_setting = is_function or name in fixed
            layouts.append(split.settings(value, (), False) if is_setting else split.data(value))
    except Opaque:
        return None
    return split.parts(CallLayout(tuple(kwargs), *layouts))


class _ByRecipe(FromRecipe):
    """Equal, hashed, copied and pickled by the call that made it."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.__wrapped__ = to_upstream(self)

    @property
    def equality_key(self) -> Hashable:
        return self.recipe.key

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _ByRecipe) or type(other) is not type(self):
            return False
        ours, theirs = self.recipe, other.recipe
        is_alike = ours.key == theirs.key and not (ours.has_changed() or theirs.has_changed())
        return ours is theirs or is_alike

    def __hash__(self) -> int:
        return hash(self.recipe.key)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.recipe,)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return repr(self.recipe) + (f".{self.attribute}" if self.attribute else "")

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class ReturnedFunction(_ByRecipe):
    """A function that one of Optax's returned: a schedule, or an injected factory."""

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        self.recipe.has_changed()  # A trace made now must not serve an equal function later.
        return _call(self, self.__wrapped__, args, kwargs)


Function = ReturnedFunction  # The name in the pickles of earlier releases.


class Init(_ByRecipe):
    """A transformation's `init`."""

    attribute = "init"

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        state = self.__wrapped__(*args, **kwargs)
        parts = self.recipe.parts or self.recipe.first_parts
        state = settled(state, (args, kwargs), parts.arrays if parts else [])
        return runner.after_reading((args, kwargs), state)


class Update(_ByRecipe):
    """A transformation's `update`. Inside a jitted function it is upstream's own.

    Attributes:
        _last: The structure of the last call's arguments, and its parts less those arguments.
        _unkept_hash: The hash of the last structure that could not be kept in `_last`.
    """

    attribute = "update"
    _last: tuple[PyTreeDef, Parts] | None = None
    _unkept_hash: int | None = None

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        has_changed = self.recipe.has_changed()
        if is_staging() or jit_is_disabled():
            return self.__wrapped__(*args, **kwargs)
        plain_call = functools.partial(self.__wrapped__, *args, **kwargs)
        parts = None if has_changed else self._split(args, kwargs)
        if parts is None:
            return runner.after_reading((args, kwargs), self._without_a_program(plain_call))
        result, compiled = runner.run(parts, plain_call, self.recipe.programs)
        if compiled:
            self._recompiles.note_compile(self._recompiles.describe(self.__wrapped__, args, kwargs))
        return result

    def _without_a_program(self, plain_call: Callable[[], _T]) -> _T:
        parts = self.recipe.first_parts
        if parts is None or parts.callables:  # A user's callable may take a new path on any step.
            return run_eagerly(plain_call)
        return self._interception.run(plain_call)

    def _split(self, args: Args, kwargs: Kwargs) -> Parts | None:
        """`_split_call`, with a shortcut for JAX arrays in the same structure as last time."""
        leaves, tree = ([], None) if kwargs else jax.tree_util.tree_flatten(args)
        if not leaves or not are_arrays(leaves):
            # Optax computes with NumPy gradients in NumPy: in their precision, to NumPy results.
            gradients = jax.tree_util.tree_leaves(args[0] if args else kwargs.get("updates"))
            return _split_call(self, args, kwargs) if are_arrays(gradients) else None
        if (last := self._last) is not None and last[0] == tree:
            layout, own_arrays, callables, has_numpy = last[1]
            return Parts(layout, own_arrays + leaves, callables, has_numpy)
        parts = _split_call(self, args, {})
        if parts is None or hash(tree) == self._unkept_hash:
            return parts
        if holds_objects(tree):  # Keeping it would keep a dropped model's static fields.
            self._unkept_hash = hash(tree)
        else:
            self._last = tree, parts._replace(arrays=parts.arrays[: -len(leaves)])
        return parts

    @functools.cached_property
    def _interception(self) -> runner.Interception:
        return runner.Interception()

    @functools.cached_property
    def _recompiles(self) -> recompiles.Recompiles:
        return recompiles.Recompiles("An optimizer's update")
