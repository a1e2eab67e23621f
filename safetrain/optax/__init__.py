"""All of the installed Optax, compiled once and equal by value."""

from safetrain._optimizers.namespace import mirror as _mirror

_mirror(__name__)
