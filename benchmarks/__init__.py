"""Compare safetrain with upstream JAX, Optax and Flax."""
