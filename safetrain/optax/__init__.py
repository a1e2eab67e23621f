"""All of the installed Optax, compiled once and equal by value."""

from safetrain._optimizers.namespace import NAMES as _NAMES

globals().update(_NAMES)
