"""JAX's own `jit`, for the core to call. `install()` imports this before it rebinds `jax.jit`."""

from jax import jit

__all__ = ["jit"]
