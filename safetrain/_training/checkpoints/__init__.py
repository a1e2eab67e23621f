"""Saving a fit, resuming it and loading it. docs/checkpoints.md describes the formats."""
