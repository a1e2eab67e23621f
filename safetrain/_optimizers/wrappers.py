"""Our versions of Optax's functions, and of the transformations and functions that they return."""

import functools
import inspect
from collections.abc import Callable, Container, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
import optax

from safetrain._compile import recompiles
from safetrain._compile.eager import run_eagerly, run_eagerly_and_tell
from safetrain._compile.keys import Key, is_plain
from safetrain._compile.static_fields import holds_objects
from safetrain._jax.settings import jit_is_disabled
from safetrain._jax.traces import is_staging
from safetrain._optimizers import runner
from safetrain._optimizers.initial_state import settled
from safetrain._optimizers.parts import (
    FromRecipe,
    Opaque,
    Parts,
    Splitter,
    are_arrays,
    in_library,
    library,
)
from safetrain._optimizers.recipe import Recipe, keywords_to_upstream, to_upstream

_P = ParamSpec("_P")
_T = TypeVar("_T")

# A Python number may be an axis or get double precision, so each new value would need a trace.
# That is worth it only for these, whose loop or branch is traced on every un-jitted call anyway.
_LOOPS = frozenset(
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
# Their arguments that go straight into an array operation, and so need no trace.
_CHANGING = frozenset({"steps", "update_period", "scale", "L"})
_signature = functools.cache(inspect.signature)


def library_function(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    """Our version of `fn`, which must depend on nothing but its arguments."""

    @functools.wraps(fn, updated=())
    def ours(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return _call(ours, fn, args, kwargs)

    library[ours] = library[fn] = fn
    return ours


def _call(callee: Any, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `fn`. Only its result tells a factory from a function of arrays."""

    def plainly() -> Any:
        result = fn(*to_upstream(args), **keywords_to_upstream(kwargs))
        if isinstance(result, optax.GradientTransformation):
            recipe = Recipe(callee, args, kwargs, result)
            return type(result)(Init(recipe), Update(recipe))
        if callable(result) and jax.tree_util.all_leaves([result]):
            given = any(result is arg for arg in (*args, *kwargs.values()))
            return result if given else Function(Recipe(callee, args, kwargs, result))
        return result

    if is_staging() or jit_is_disabled():
        return plainly()
    parts = _split_utility(callee, fn, args, kwargs)
    if parts is not None and not parts.callables:
        owner = callee.recipe.programs if isinstance(callee, FromRecipe) else None
        return runner.run(parts, plainly, owner)
    return runner.after_reading((args, kwargs), run_eagerly(plainly))


def _split_utility(callee: Any, fn: Callable[..., Any], args: Any, kwargs: Any) -> Parts | None:
    """The parts of a call on JAX arrays. A NumPy array may get double precision, so it has none."""
    numbers: dict[str, Any] = {}
    if in_library(fn) and getattr(fn, "__name__", None) in _LOOPS:
        try:
            args, kwargs = (), _signature(fn).bind(*args, **kwargs).arguments
        except TypeError:
            return None
        numbers = {name: value for name, value in kwargs.items() if is_plain(value)}
    others = [value for name, value in kwargs.items() if name not in numbers]
    leaves = jax.tree_util.tree_leaves((args, others))
    if not leaves or not are_arrays(leaves):
        return None
    return _split_call(callee, args, kwargs, fixed=numbers.keys() - _CHANGING)


def _split_call(callee: Any, args: Any, kwargs: Any, fixed: Container[str] = ()) -> Parts | None:
    """The numbers of `fixed` keywords stay Python's own, and the others become arrays."""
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
    return split.parts(Key(tuple(kwargs), *layouts))


class _ByRecipe(FromRecipe):
    """Equal, hashed, copied and pickled by the call that made it."""

    attribute: str | None = None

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

    def __reduce__(self) -> Any:
        return type(self), (self.recipe,)

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __repr__(self) -> str:
        return repr(self.recipe) + (f".{self.attribute}" if self.attribute else "")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class Function(_ByRecipe):
    """A function that the library returned: a schedule, or an injected factory."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.recipe.has_changed()  # A trace made now must not serve an equal function later.
        return _call(self, self.__wrapped__, args, kwargs)


class Init(_ByRecipe):
    """A transformation's `init`."""

    attribute = "init"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = self.__wrapped__(*args, **kwargs)
        parts = self.recipe.parts or self.recipe.first_parts
        state = settled(state, (args, kwargs), parts.arrays if parts else [])
        return runner.after_reading((args, kwargs), state)


class Update(_ByRecipe):
    """A transformation's `update`. Inside a jitted function it is upstream's own."""

    attribute = "update"
    _last: tuple[Any, Parts] | None = None
    _last_with_objects: int | None = None
    _needs_interception = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        has_changed = self.recipe.has_changed()
        if is_staging() or jit_is_disabled():
            return self.__wrapped__(*args, **kwargs)
        plainly = functools.partial(self.__wrapped__, *args, **kwargs)
        parts = None if has_changed else self._split(args, kwargs)
        if parts is None:
            return runner.after_reading((args, kwargs), self._as_upstream(plainly))
        made = recompiles.count.programs
        result = runner.run(parts, plainly, self.recipe.programs)
        if recompiles.count.programs != made:
            self._recompiles.note_compile(self._recompiles.describe(self.__wrapped__, args, kwargs))
        return result

    def _as_upstream(self, plainly: Callable[[], _T]) -> _T:
        """Operation by operation. Interception slows each, so it ends once it is seen needless."""
        if not self._needs_interception:
            return plainly()
        result, handled = run_eagerly_and_tell(plainly)
        # Optax's own code takes the same path on every step, and a user's callable may not.
        parts = self.recipe.first_parts
        self._needs_interception = bool(handled or parts is None or parts.callables)
        return result

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Parts | None:
        """`_split_call`, but JAX arrays in the last call's tree get its layout at once."""
        leaves, tree = jax.tree_util.tree_flatten(args)
        if kwargs or not leaves or not are_arrays(leaves):
            # Optax computes with NumPy gradients in NumPy: in their precision, to NumPy results.
            gradients = jax.tree_util.tree_leaves(args[0] if args else kwargs.get("updates"))
            return _split_call(self, args, kwargs) if are_arrays(gradients) else None
        last = self._last
        if last is None or last[0] != tree:
            parts = _split_call(self, args, {})
            if parts is None or hash(tree) == self._last_with_objects:
                return parts
            if holds_objects(tree):  # Remembering it would keep a dropped model's static fields.
                self._last_with_objects = hash(tree)
                return parts
            own_arrays = parts.arrays[: len(parts.arrays) - len(leaves)]
            last = self._last = tree, parts._replace(arrays=own_arrays)
        layout, own_arrays, callables, has_numpy = last[1]
        return Parts(layout, own_arrays + leaves, callables, has_numpy)

    @functools.cached_property
    def _recompiles(self) -> recompiles.Recompiles:
        return recompiles.Recompiles("An optimizer's update")
