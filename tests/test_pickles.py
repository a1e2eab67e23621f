"""Pickles that a released version wrote still load, and still work."""

import pickle

import jax
import jax.numpy as jnp
import pytest

import safetrain
from tests import pickles
from tests.probes import ROOT, assert_same


@pytest.fixture(scope="module")
def both():
    return pickle.loads((ROOT / "tests" / "released_c548718.pickle").read_bytes()), pickles.build()


def test_optimizers(both):
    loaded, built = both
    grads = jax.tree.map(jnp.cos, pickles.PARAMS)
    assert loaded["plain"] == built["plain"]
    for group in ("plain", "with callables"):
        for name, tx in built[group].items():
            old, new = (x.update(grads, x.init(grads), grads) for x in (loaded[group][name], tx))
            assert_same(old, new)


def test_train_states_and_results(both):
    loaded, built = both

    @safetrain.jit
    def step(state):
        grads = jax.grad(lambda p: state.apply_fn(p, jnp.ones(3)).sum())(state.params)
        return jax.tree.leaves(state.apply_gradients(grads=grads))

    for old, new in zip(loaded["states"], built["states"], strict=True):
        assert old.apply_fn.__self__ == new.apply_fn.__self__
        assert_same(step(old), step(new))
    assert_same(vars(loaded["result"]), vars(built["result"]))
