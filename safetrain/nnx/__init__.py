"""All of the installed `flax.nnx`, compiled once and with a faster `jit`, and `Repeat`."""

from safetrain._jax.flax_imports import explaining_flax as _explaining_flax

with _explaining_flax():
    from flax.nnx import *  # noqa: F403

from safetrain._layers.nnx_repeat import Repeat as Repeat
from safetrain._layers.nnx_stacking import stack_layers as stack_layers
from safetrain._layers.nnx_stacking import unstack_layers as unstack_layers
from safetrain._nnx.namespace import mirror as _mirror

Repeat.__module__ = __name__  # What pickles store.

# Editors and type checkers go on seeing Flax's, whose signatures ours have.
_mirror(__name__)
