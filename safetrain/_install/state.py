"""What `install` has been asked for. Every replacement reads it when it is called."""

is_installed = False
"""A library keeps what it imported by name, so after `uninstall` ours must step aside."""

strict = False
"""Whether an escaped tracer is an error."""

reports = False
"""Whether the report is printed at exit."""

compiles = 0
"""How many programs XLA has compiled under `install`, for safetrain and for JAX itself."""
