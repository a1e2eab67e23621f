"""Drop-in, leak-free replacements for JAX, Optax and Flax training utilities."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from safetrain.errors import (
    CheckpointError,
    ClosedError,
    InvalidArgumentError,
    LateInstallWarning,
    NonFiniteLossError,
    RecompileWarning,
    SafetrainError,
    TracerEscapeError,
    TracerEscapeWarning,
    UnsupportedJaxError,
)

if TYPE_CHECKING:
    from safetrain import lax, nnx, optax
    from safetrain._buckets import pad_to_bucket
    from safetrain._compile.cache import cache_info, clear_cache, configure_cache
    from safetrain._compile.jit import jit
    from safetrain._inference.predictor import Predictor, inference
    from safetrain._inference.throughput import Throughput, throughput
    from safetrain._install.rebinding import install, uninstall
    from safetrain._install.report import report
    from safetrain._layers.repeat import Repeat
    from safetrain._layers.sequential import Sequential
    from safetrain._layers.stacking import stack_layers, unstack_layers
    from safetrain._optimizers.compile_once import compile_once
    from safetrain._optimizers.radam import radam, scale_by_radam
    from safetrain._training.checkpoints.loading import load_checkpoint
    from safetrain._training.fit import fit
    from safetrain._training.result import FitResult
    from safetrain._training.state import TrainState
    from safetrain._training.step import StepState, train_step

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "ClosedError",
    "FitResult",
    "InvalidArgumentError",
    "LateInstallWarning",
    "NonFiniteLossError",
    "Predictor",
    "RecompileWarning",
    "Repeat",
    "SafetrainError",
    "Sequential",
    "StepState",
    "Throughput",
    "TracerEscapeError",
    "TracerEscapeWarning",
    "TrainState",
    "UnsupportedJaxError",
    "cache_info",
    "clear_cache",
    "compile_once",
    "configure_cache",
    "fit",
    "inference",
    "install",
    "jit",
    "lax",
    "load_checkpoint",
    "nnx",
    "optax",
    "pad_to_bucket",
    "radam",
    "report",
    "scale_by_radam",
    "stack_layers",
    "throughput",
    "train_step",
    "uninstall",
    "unstack_layers",
]

# Loaded on first use: an Optax user does not pay for importing Flax, and under `install()` a script
# can still set the environment that JAX reads when it is imported.
_LAZY = {
    "_buckets": ("pad_to_bucket",),
    "_compile.cache": ("cache_info", "clear_cache", "configure_cache"),
    "_compile.jit": ("jit",),
    "_inference.predictor": ("Predictor", "inference"),
    "_inference.throughput": ("Throughput", "throughput"),
    "_install.rebinding": (
        "install",
        "uninstall",
        "load_ipython_extension",
        "unload_ipython_extension",
    ),
    "_install.report": ("report",),
    "_layers.repeat": ("Repeat",),
    "_layers.sequential": ("Sequential",),
    "_layers.stacking": ("stack_layers", "unstack_layers"),
    "_optimizers.compile_once": ("compile_once",),
    "_optimizers.radam": ("radam", "scale_by_radam"),
    "_training.checkpoints.loading": ("load_checkpoint",),
    "_training.fit": ("fit",),
    "_training.result": ("FitResult",),
    "_training.state": ("TrainState",),
    "_training.step": ("StepState", "train_step"),
}

if not TYPE_CHECKING:
    # Where Flax cannot be imported, `import *` and `help` leave out the names that need it.
    _NAMES = globals().pop("__all__")

    def _is_usable(name: str) -> bool:
        try:
            return hasattr(sys.modules[__name__], name)
        except UnsupportedJaxError:
            return False

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return list(filter(_is_usable, _NAMES))
        if name in ("lax", "nnx", "optax"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _LAZY.items():
            if name in names:
                from safetrain._jax.flax_imports import explaining_flax

                with explaining_flax():
                    globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
