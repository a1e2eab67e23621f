"""Flax's NNX and ours. Where Flax cannot import NNX, a test that uses either is skipped."""

import os

import pytest

import safetrain

REASON = "this Flax cannot import NNX on this JAX"


class _Absent(type):
    """While tests are collected it stands for any name, class or decorator. In a test, it skips."""

    def __getattr__(cls, name):
        if name.startswith("_") or name == "pytestmark":
            raise AttributeError(name)
        return cls()

    def __call__(cls, *args, **kwargs):
        if "PYTEST_CURRENT_TEST" in os.environ:
            pytest.skip(REASON)
        return cls


try:
    our_nnx = safetrain.nnx
except safetrain.UnsupportedJaxError:
    HAS_NNX, nnx = False, _Absent("nnx", (), {"__init_subclass__": lambda cls, **options: None})
    our_nnx = nnx
else:
    from flax import nnx

    HAS_NNX = True

needs_nnx = pytest.mark.skipif(not HAS_NNX, reason=REASON)
"""For a test that reaches NNX by another way, such as a subprocess."""
