"""Fill `safetrain.optax` and its submodules from whichever Optax is installed."""

import functools
import importlib.machinery
import sys
import types
from collections.abc import Callable
from typing import Any

import optax

from safetrain._optimizers.accumulation import MultiSteps
from safetrain._optimizers.parts import library
from safetrain._optimizers.radam import radam, scale_by_radam
from safetrain._optimizers.wrappers import library_function

# Ours, by the id of the upstream object that it replaces.
counterparts: dict[int, Any] = {
    id(optax.radam): radam,
    id(optax.scale_by_radam): scale_by_radam,
    id(optax.MultiSteps): MultiSteps,
}


def mirror(name: str, upstream: types.ModuleType = optax) -> None:
    """Give the module called `name` a counterpart of each public name of `upstream`."""
    namespace = vars(sys.modules[name])
    for attribute, value in list(vars(upstream).items()):
        if attribute in ("__all__", "__version__", "__doc__"):
            namespace[attribute] = value
        elif not attribute.startswith("_"):
            imported = isinstance(value, types.ModuleType) and not is_submodule(value, upstream)
            namespace[attribute] = value if imported else _counterpart(name, attribute, value)

    def deprecated(attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return _counterpart(name, attribute, getattr(upstream, attribute))

    namespace["__getattr__"] = deprecated


def is_submodule(value: Any, parent: types.ModuleType) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__.startswith(parent.__name__ + ".")


def _counterpart(module: str, name: str, value: Any) -> Any:
    if id(value) in counterparts:
        return counterparts[id(value)]
    if isinstance(value, types.ModuleType):
        path = f"{module}.{name}"
        ours: Any = types.ModuleType(path)
        ours.__spec__ = importlib.machinery.ModuleSpec(path, None, is_package=True)
        ours.__path__ = []
        sys.modules[path] = counterparts[id(value)] = ours
        mirror(path, value)
    elif not _is_optax_function(value):
        return value
    elif _is_tree_helper(value):
        ours = library[value] = value
    else:
        ours = counterparts[id(value)] = library_function(value)
        ours.__module__, ours.__name__, ours.__qualname__ = module, name, name
    return ours


def _home(fn: Callable[..., Any]) -> str:
    return str(getattr(fn.func if isinstance(fn, functools.partial) else fn, "__module__", ""))


def _is_optax_function(value: Any) -> bool:
    is_alias = hasattr(value, "__origin__")
    is_function = callable(value) and not isinstance(value, type) and not is_alias
    return is_function and _home(value).startswith("optax.")


def _is_tree_helper(fn: Callable[..., Any]) -> bool:
    """These never recompile, and some must return the very objects that they were given."""
    return _home(fn).startswith("optax.tree_utils.")
