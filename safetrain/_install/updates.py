"""An un-jitted Optax update under `install`: one program, where nobody could tell the difference.

Any other update is upstream's own, and each transformation inside it then decides for itself.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from safetrain._compile.keys import is_plain
from safetrain._compile.powers import integer_power
from safetrain._compile.report import recompiles
from safetrain._jax.intercept import intercept
from safetrain._jax.jaxprs import JIT, is_power
from safetrain._jax.traces import is_staging, staging_depth
from safetrain._optimizers.parts import Opaque, Parts, in_library, library, stays_whole
from safetrain._optimizers.recipe import Recipe
from safetrain._optimizers.wrappers import Init, Update
from safetrain._types import Args, Function, Kwargs, PyTree

# The arguments whose callable is given only a count. Any other callable of the user's would get
# copies of the trees, with their dicts sorted, and what it changed in place would be lost.
_SCHEDULES = "learning_rate", "adam_learning_rate", "step_size_fn", "weight_decay"


def _with_unjitted_powers(radam: Function) -> Function:
    """RAdam magnifies the last bit of `b2**count` to 1%, and a compiled power rounds otherwise.

    Inside control flow, such as that of `apply_if_finite`, upstream's power is compiled too.
    """

    def power(primitive: Primitive, args: Sequence[jax.Array], params: Kwargs) -> object:
        if is_power(params["jaxpr"]) and jnp.issubdtype(jax.typeof(args[1]).dtype, jnp.integer):
            return [integer_power(jnp.asarray(args[0]), args[1])]
        return NotImplemented

    @functools.wraps(radam)
    def make(*args: object, **kwargs: object) -> optax.GradientTransformation:
        made = radam(*args, **kwargs)

        def update(*args: PyTree, **kwargs: PyTree) -> PyTree:
            with intercept({JIT: power} if staging_depth() == 1 else {}):
                return made.update(*args, **kwargs)

        return made._replace(update=update)

    return make


TRACED_AS = {radam: _with_unjitted_powers(radam) for radam in (optax.radam, optax.scale_by_radam)}
"""What to trace in place of a factory, for the program of an un-jitted update."""
library.update({each: each for each in TRACED_AS.values()})


class LiveRecipe(Recipe):
    """A call of upstream's own function. Its program may call only the user's schedules."""

    def __init__(
        self, callee: Function, args: Args, kwargs: Kwargs, upstream: object = None
    ) -> None:
        """A pickle calls this without `upstream`."""
        super().__init__(callee, args, kwargs, upstream or callee(*args, **kwargs))

    def __reduce__(self) -> tuple[object, ...]:
        return LiveRecipe, *super().__reduce__()[1:]

    def _split(self, callee: Function) -> Parts:
        others = [*self.args, *(v for name, v in self.kwargs.items() if name not in _SCHEDULES)]
        for leaf in jax.tree.leaves(others, stays_whole):
            if callable(leaf) and not in_library(leaf) and not is_plain(leaf):
                raise Opaque
        parts = super()._split(TRACED_AS.get(callee, callee))
        if parts.has_numpy:
            raise Opaque
        return parts


class _ByIdentity:
    """Compared and shown as upstream's function is. A static argument then holds it weakly."""

    __eq__, __hash__ = object.__eq__, object.__hash__
    __wrapped__: Function

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class PlainInit(_ByIdentity, Init):
    """Upstream's `init`, with the recipe that lets a `chain` around it be compiled."""

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.__wrapped__(*args, **kwargs)


class CautiousUpdate(_ByIdentity, Update):
    """Our `update` for the calls that fit one program, and upstream's for the others."""

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        parts = None if is_staging() else self.recipe.parts
        if parts is not None and _fit_one_program([*args, *kwargs.values()], parts.arrays):
            return super().__call__(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    @functools.cached_property
    def _recompiles(self) -> recompiles.Recompiles:
        return recompiles.Recompiles(None, None)  # Upstream gives no warning.


def _fit_one_program(trees: list[PyTree], settings: list[ArrayLike]) -> bool:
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


def _is_unsorted_dict(node: object) -> bool:
    if type(node) is not dict:
        return False
    keys = list(node)
    return not all(type(key) is str for key in keys) or keys != sorted(keys)
