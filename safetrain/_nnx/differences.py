"""The names under which released versions pickled the differences in an `nnx.Repeat`."""

from safetrain._layers.nnx_differences import AttributePath as Place
from safetrain._layers.nnx_differences import Difference

__all__ = ["Difference", "Place"]
