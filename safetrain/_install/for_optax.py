"""What takes the place of Optax's functions.

Only an un-jitted `update` changes: it runs as `safetrain.optax`'s does. All else in which that
differs from Optax could change a program's numbers, and is left out. So RAdam keeps upstream's
rounding errors, and a rebuilt optimizer equals no other: a step that takes one is traced again, and
sees whichever globals have changed. Utilities and classes, such as `MultiSteps`, compile once
through `jax.lax`.
"""

import collections
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import safetrain.optax  # noqa: F401 (fills `library`, from names that are still upstream's)
from safetrain._compile import recompiles
from safetrain._compile.eager import integer_power, run_eagerly
from safetrain._install import report
from safetrain._install.replacement import Function, Replacement, replace
from safetrain._jax.checks import verify
from safetrain._jax.intercept import intercept
from safetrain._jax.jaxprs import JIT, is_power
from safetrain._jax.traces import is_staging, staging_depth
from safetrain._optimizers.namespace import counterparts, is_submodule
from safetrain._optimizers.parts import Parts, library
from safetrain._optimizers.recipe import Recipe, canonical, frozen, take_apart
from safetrain._optimizers.wrappers import Init, Update

_TRANSFORMATIONS = optax.GradientTransformation, optax.GradientTransformationExtraArgs
# What to trace in place of a factory, for the program of an un-jitted update.
_callees: dict[Function, Function] = {}


def replacements() -> list[Replacement]:
    verify()
    for radam in (optax.radam, optax.scale_by_radam):
        _callees[radam] = callee = _with_unjitted_powers(radam)
        library[callee] = callee
    found, modules = [], collections.deque([optax])
    by_original: dict[int, Replacement] = {}  # One function can have several names.
    while modules:
        module = modules.popleft()
        for name, value in vars(module).items():
            if name.startswith("_"):
                continue
            if is_submodule(value, module) and "._" not in value.__name__:
                modules.append(value)
            elif id(value) in counterparts and callable(value) and not isinstance(value, type):
                if id(value) not in by_original:
                    by_original[id(value)] = first = replace(module, name, _with_compiled_update)
                    library[first.ours] = _callees.get(value, value)
                found.append(by_original[id(value)]._replace(module=module, name=name))
    return found


def _with_compiled_update(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        if type(made) not in _TRANSFORMATIONS or is_staging():
            return made
        recipe = LiveRecipe(original, args, kwargs, made)
        return type(made)(PlainInit(recipe), CautiousUpdate(recipe))

    return call


def _with_unjitted_powers(radam: Function) -> Function:
    """RAdam magnifies the last bit of `b2**count` to 1%, and a compiled power rounds otherwise.

    Inside control flow, such as that of `apply_if_finite`, upstream's is compiled too.
    """

    def power(primitive: Any, args: Any, params: Any) -> Any:
        if is_power(params["jaxpr"]) and jnp.issubdtype(jax.typeof(args[1]).dtype, jnp.integer):
            return [integer_power(jnp.asarray(args[0]), args[1])]
        return NotImplemented

    @functools.wraps(radam)
    def make(*args: Any, **kwargs: Any) -> Any:
        made = radam(*args, **kwargs)

        def update(*args: Any, **kwargs: Any) -> Any:
            with intercept({JIT: power} if staging_depth() == 1 else {}):
                return made.update(*args, **kwargs)

        return made._replace(update=update)

    return make


class LiveRecipe(Recipe):
    """A call whose arguments stay the caller's. Once one is changed in place, it has no parts."""

    def __init__(
        self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any], upstream: Any = None
    ) -> None:
        self.callee = callee
        self.upstream = callee(*args, **kwargs) if upstream is None else upstream
        self.args, self.kwargs = canonical(callee, args, kwargs)
        self._first = self._take_apart()

    def __reduce__(self) -> Any:
        return LiveRecipe, (self.callee, self.args, self.kwargs)

    @property
    def parts(self) -> Parts | None:
        first = self._first
        now = first and self._take_apart()
        if first is None or now is None or now.layout != first.layout:
            return None
        objects = [*now.arrays, *now.callables], [*first.arrays, *first.callables]
        return first if all(map(operator.is_, *objects)) else None

    def give_up(self) -> None:
        self._first = None

    def _take_apart(self) -> Parts | None:
        callee = _callees.get(self.callee, self.callee)
        try:
            parts = take_apart(callee, *frozen((self.args, self.kwargs), []))
        except (TypeError, ValueError):  # Such as a dict whose keys cannot be sorted.
            return None
        return None if parts is None or parts.has_numpy else parts


class _ByIdentity:
    """As upstream's functions are compared. A static argument then holds them weakly."""

    __eq__, __hash__ = object.__eq__, object.__hash__


class PlainInit(_ByIdentity, Init):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


class CautiousUpdate(_ByIdentity, Update):
    recipe: LiveRecipe

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_staging():
            return self.__wrapped__(*args, **kwargs)
        # Upstream computes with NumPy arrays and Python numbers in double precision.
        leaves = jax.tree.leaves((args, kwargs))
        if all(isinstance(leaf, jax.Array) or callable(leaf) for leaf in leaves):
            try:
                return super().__call__(*args, **kwargs)
            except (TypeError, ValueError):  # No one program takes leaves on different devices.
                self.recipe.give_up()
        return run_eagerly(self.__wrapped__, *args, **kwargs)

    @functools.cached_property
    def _recompiles(self) -> recompiles.Listener:
        return report.Noter("optax_call")
