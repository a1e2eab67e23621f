"""All that leans on JAX's internals or versions, and the workarounds for XLA.

`checks.verify` tries each assumption on the installed JAX before the first trace.
"""
