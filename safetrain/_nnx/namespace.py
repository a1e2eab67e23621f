"""Fill `safetrain.nnx` from whichever Flax is installed."""

import functools
import sys
import types
from typing import Any

from flax import nnx

from safetrain._nnx import eager
from safetrain._nnx.jit import jit

OURS: dict[str, Any] = {
    "jit": jit,
    "clone": eager.leaving_no_cycles(nnx.clone),
    **{name: getattr(eager, name) for name in ("RNN", "Optimizer", "ModelAndOptimizer")},
    **{
        name: eager.compiled_once(getattr(nnx, name))
        for name in ("cond", "switch", "while_loop", "fori_loop")
    },
    **{
        name: eager.transformation(getattr(nnx, name))
        for name in ("scan", "grad", "value_and_grad", "vmap", "remat")
    },
}


def mirror(name: str) -> None:
    """Put ours in place of Flax's in the module called `name`, which has all of Flax's names."""
    namespace = vars(sys.modules[name])
    for attribute, ours in OURS.items():
        namespace[attribute] = ours
        ours.__module__, ours.__qualname__ = name, attribute  # Where `pickle` looks for it.
    for path, module in list(sys.modules.items()):  # For `from safetrain.nnx.bridge import ...`.
        if path.startswith("flax.nnx."):
            sys.modules[name + path.removeprefix("flax.nnx")] = module
    namespace["compat"] = sys.modules[f"{name}.compat"] = _compat(f"{name}.compat")
    namespace["__all__"] = sorted(key for key in namespace if not key.startswith("_"))

    def deprecated(attribute: str) -> object:
        if attribute.startswith("_"):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return getattr(nnx, attribute)

    namespace["__getattr__"] = deprecated


def _compat(name: str) -> types.ModuleType:
    """`nnx.compat` has the same functions, with graph mode as their default."""
    module = types.ModuleType(name, nnx.compat.__doc__)
    for attribute, value in vars(nnx.compat).items():
        if attribute in OURS and isinstance(value, functools.partial):
            value = functools.partial(OURS[attribute], **value.keywords)
        if not attribute.startswith("_"):
            setattr(module, attribute, value)
    return module
