"""`flax.nnx`, for the code that takes any kind of model.

On some pairs of Flax and JAX, Linen works but NNX cannot be imported. No model is then of NNX, so
`fit` and `inference` need only classes for `isinstance` to answer no to.
"""

import importlib
from typing import TYPE_CHECKING, Any, Generic, TypeVarTuple

from safetrain._jax.flax_imports import explaining_flax
from safetrain.errors import UnsupportedJaxError

_Parameters = TypeVarTuple("_Parameters")


class _NoInstances(Generic[*_Parameters]):
    """Generic, because annotations subscript NNX's classes."""


class _BrokenNnx:
    """Stands in for `flax.nnx`. Any use of more than its classes raises the explanation."""

    BatchStat = Module = Param = Pytree = RngState = State = Variable = _NoInstances

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that inspect a module's globals probe for such names.
            raise AttributeError(name)
        # It fails afresh. Keeping the first error would keep its callers' frames, and their arrays.
        with explaining_flax():
            return getattr(importlib.import_module("flax.nnx"), name)


if TYPE_CHECKING:
    from flax import nnx as nnx
else:
    try:
        with explaining_flax():
            from flax import nnx
    except UnsupportedJaxError:
        nnx = _BrokenNnx()
