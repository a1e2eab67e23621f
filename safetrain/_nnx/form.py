"""Older pickles of a `StepState` look for `Form` in this module."""

from safetrain._models.form import Form as Form
