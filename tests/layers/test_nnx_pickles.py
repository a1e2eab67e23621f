"""A result that holds an `nnx.Repeat`, pickled by a released version, still loads and works."""

import functools
import operator
import pickle
from pathlib import Path

import jax.numpy as jnp
import pytest

import safetrain
from tests.optional_nnx import needs_nnx, nnx, our_nnx
from tests.probes import assert_same


def build(scales):
    """Each block has a `partial` of its own, and the Repeat stores them all."""
    blocks = [
        nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(i)), functools.partial(operator.mul, scale))
        for i, scale in enumerate(scales)
    ]
    return safetrain.FitResult(our_nnx.Repeat(blocks, len(blocks)), {"loss": [1.0]}, steps=1)


def test_blocks_that_hold_different_objects():
    # `[build([0.1, 0.1]), build([0.1, 0.2])]`, as pickled by commit 9f41532 on jax 0.10.2.
    expected, x = build([0.1, 0.1]), jnp.array([1.0, -2.0, 3.0])
    stored = Path(__file__).with_name("released_9f41532.pickle").read_bytes()
    alike, unlike = pickle.loads(stored)
    assert_same(alike.params(x), expected.params(x))
    assert_same(pickle.loads(pickle.dumps(alike)).params(x), expected.params(x))
    with pytest.raises(safetrain.InvalidArgumentError, match=r"block 1 differs.*layers\.1"):
        unlike.params(x)


@needs_nnx
@pytest.mark.parametrize("name", ["stack_layers", "unstack_layers"])
def test_a_function_that_a_pickle_names(name):
    stored = f"csafetrain._nnx.stacking\n{name}\n.".encode()  # Where commit 9f41532 had it.
    assert pickle.loads(stored) is getattr(our_nnx, name)
