"""The drop-in `nnx` namespace, and its `jit`."""
