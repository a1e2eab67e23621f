"""`Repeat` and its conversions, for Flax NNX."""

from safetrain._nnx.repeat import Repeat
from safetrain._nnx.stacking import stack_layers, unstack_layers

__all__ = ["Repeat", "stack_layers", "unstack_layers"]

Repeat.__module__ = __name__  # What pickles store.
