"""An un-jitted Optax update under `install`: one program, where nobody could tell the difference.

Any other is upstream's own. The transformations that it is built from then decide for themselves.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from safetrain._compile import recompiles
from safetrain._compile.eager import integer_power
from safetrain._compile.keys import is_plain
from safetrain._install.replacement import Function
from safetrain._jax.intercept import intercept
from safetrain._jax.jaxprs import JIT, is_power
from safetrain._jax.traces import is_staging, staging_depth
from safetrain._optimizers.parts import Parts, in_library, library, stays_whole
from safetrain._optimizers.recipe import Recipe, take_apart
from safetrain._optimizers.wrappers import Init, Update

# These are given a count. Any other callable of the user's would get copies of the trees, with
# their dicts sorted, and what it changed in place would be lost.
_SCHEDULES = "learning_rate", "adam_learning_rate", "step_size_fn", "weight_decay"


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


TRACED_AS = {radam: _with_unjitted_powers(radam) for radam in (optax.radam, optax.scale_by_radam)}
"""What to trace in place of a factory, for the program of an un-jitted update."""
library.update({each: each for each in TRACED_AS.values()})


class LiveRecipe(Recipe):
    """A call of upstream's own function. Only a schedule of the user's lets it be compiled."""

    def __init__(
        self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any], upstream: Any = None
    ) -> None:
        super().__init__(callee, args, kwargs, upstream or callee(*args, **kwargs))

    def __reduce__(self) -> Any:
        return LiveRecipe, *super().__reduce__()[1:]

    @functools.cached_property
    def first_parts(self) -> Parts | None:
        others = [*self.args, *(v for name, v in self.kwargs.items() if name not in _SCHEDULES)]
        try:
            if any(map(_is_users_callable, jax.tree.leaves(others, stays_whole))):
                return None
            parts = take_apart(TRACED_AS.get(self.callee, self.callee), self.args, self.kwargs)
        except (TypeError, ValueError):  # Such as a dict whose keys cannot be sorted.
            return None
        return None if parts is None or parts.has_numpy else parts


def _is_users_callable(value: Any) -> bool:
    return callable(value) and not in_library(value) and not is_plain(value)


class _ByIdentity:
    """As upstream's functions are compared and shown. A static argument then holds them weakly."""

    __eq__, __hash__ = object.__eq__, object.__hash__
    __wrapped__: Function

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class PlainInit(_ByIdentity, Init):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


class CautiousUpdate(_ByIdentity, Update):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parts = None if is_staging() else self.recipe.parts
        if parts is not None and _fit_one_program([*args, *kwargs.values()], parts.arrays):
            return super().__call__(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    @functools.cached_property
    def _recompiles(self) -> recompiles.Recompiles:
        return recompiles.Recompiles(None, None)  # Upstream gives no warning.


def _fit_one_program(trees: list[Any], settings: list[Any]) -> bool:
    """Whether a program would give results of the types, the order and the devices of upstream's.

    Upstream computes with NumPy arrays and Python numbers in double precision, and commits a result
    to a device only if that result depends on a committed array.
    """
    leaves = jax.tree.leaves(trees, _is_unsorted_dict)
    leaves += [x for x in settings if isinstance(x, jax.Array)]
    if not all(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in leaves):
        return False
    committed = [x.sharding for x in leaves if x.committed]
    homes = {getattr(each, "mesh", each) for each in committed}
    return len(homes) <= 1 and (len(committed) in (0, len(leaves)) or jax.device_count() == 1)


def _is_unsorted_dict(node: Any) -> bool:
    if type(node) is not dict:
        return False
    keys = list(node)
    return not all(type(key) is str for key in keys) or keys != sorted(keys)
