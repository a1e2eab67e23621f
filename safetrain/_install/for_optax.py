"""What takes the place of Optax's functions.

Only an un-jitted `update` changes: see `updates`. All else in which `safetrain.optax` differs
from Optax could change a program's numbers, and is left out. So RAdam keeps upstream's
rounding errors, and a rebuilt optimizer equals no other: a step that takes one is traced again, and
sees whichever globals have changed. Utilities and classes, such as `MultiSteps`, compile once
through JAX's primitives.
"""

import optax

from safetrain._install.replacement import Replacement, replace
from safetrain._install.updates import TRACED_AS, CautiousUpdate, LiveRecipe, PlainInit
from safetrain._jax.checks import verify
from safetrain._jax.traces import is_staging
from safetrain._optimizers.namespace import counterparts, is_submodule
from safetrain._optimizers.parts import library
from safetrain._types import Function

_TRANSFORMATIONS = optax.GradientTransformation, optax.GradientTransformationExtraArgs


def replacements() -> list[Replacement]:
    verify()
    found, modules = [], [optax]
    by_original: dict[int, Replacement] = {}  # One function can have several names.
    for module in modules:  # It grows, so that a function is named after its shortest path.
        for name, value in vars(module).items():
            if name.startswith("_"):
                continue
            if is_submodule(value, module) and "._" not in value.__name__:
                modules.append(value)
            elif id(value) in counterparts and callable(value) and not isinstance(value, type):
                if id(value) not in by_original:
                    by_original[id(value)] = first = replace(module, name, _with_compiled_update)
                    library[first.ours] = TRACED_AS.get(value, value)
                found.append(by_original[id(value)]._replace(owner=module, name=name))
    return found


def _with_compiled_update(original: Function) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        made = original(*args, **kwargs)
        if type(made) not in _TRANSFORMATIONS or is_staging():
            return made
        recipe = LiveRecipe(original, args, kwargs, made)
        return type(made)(PlainInit(recipe), CautiousUpdate(recipe))

    return call
