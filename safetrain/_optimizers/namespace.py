"""The names of `safetrain.optax` and its submodules, from whichever Optax is installed.

They are read when this module is imported, which `install()` does before it rebinds any of Optax's.
"""

import functools
import importlib.machinery
import sys
import types

import optax

from safetrain._optimizers.accumulation import MultiSteps
from safetrain._optimizers.parts import library
from safetrain._optimizers.radam import radam, scale_by_radam
from safetrain._optimizers.wrappers import library_function

# Ours, by the id of the upstream object that it replaces.
counterparts: dict[int, object] = {
    id(optax.radam): radam,
    id(optax.scale_by_radam): scale_by_radam,
    id(optax.MultiSteps): MultiSteps,
}


def _mirror(name: str, upstream: types.ModuleType) -> dict[str, object]:
    """The namespace of our module `name`, with a counterpart of each public name of `upstream`."""

    def deprecated(attribute: str) -> object:
        if attribute.startswith("_"):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return _counterpart(name, attribute, getattr(upstream, attribute))

    namespace: dict[str, object] = {"__getattr__": deprecated}
    for attribute, value in list(vars(upstream).items()):
        if attribute in ("__all__", "__version__", "__doc__"):
            namespace[attribute] = value
        elif not attribute.startswith("_"):
            imported = isinstance(value, types.ModuleType) and not is_submodule(value, upstream)
            namespace[attribute] = value if imported else _counterpart(name, attribute, value)
    return namespace


def is_submodule(value: object, parent: types.ModuleType) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__.startswith(parent.__name__ + ".")


def _counterpart(module: str, name: str, value: object) -> object:
    if id(value) in counterparts:
        return counterparts[id(value)]
    if isinstance(value, types.ModuleType):
        path = f"{module}.{name}"
        submodule = sys.modules[path] = counterparts[id(value)] = types.ModuleType(path)
        spec = importlib.machinery.ModuleSpec(path, None, is_package=True)
        vars(submodule).update(_mirror(path, value), __spec__=spec, __path__=[])
        return submodule
    is_type = isinstance(value, type) or hasattr(value, "__origin__")  # A class, or an alias.
    if is_type or not callable(value) or not _home(value).startswith("optax."):
        return value
    if _home(value).startswith("optax.tree_utils."):
        # These never recompile, and some must return the very objects that they were given.
        library[value] = value
        return value
    ours = counterparts[id(value)] = library_function(value)
    ours.__module__, ours.__name__, ours.__qualname__ = module, name, name
    return ours


def _home(fn: object) -> str:
    return str(getattr(fn.func if isinstance(fn, functools.partial) else fn, "__module__", ""))


NAMES = _mirror("safetrain.optax", optax)
