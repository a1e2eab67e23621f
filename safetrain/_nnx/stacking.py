"""Released pickles, such as of a `TrainState`'s `apply_fn`, look for these functions here."""

from safetrain._layers.nnx_stacking import stack_layers, unstack_layers

__all__ = ["stack_layers", "unstack_layers"]
