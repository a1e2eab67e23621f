"""Pickles that a released version wrote still load, and still work."""

import copy
import dataclasses
import gc
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import safetrain
from tests import pickles
from tests.optional_nnx import nnx
from tests.probes import ROOT, assert_same, live_bytes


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


def test_what_cache_info_returned():
    stored = (  # By commit 9f41532, after one compile.
        b"\x80\x04\x95W\x00\x00\x00\x00\x00\x00\x00\x8c\x18safetrain._compile.cache\x94\x8c\tCacheInfo"
        b"\x94\x93\x94K\x01M\x00\x01\x86\x94\x81\x94}\x94(\x8c\x06nbytes\x94J\x00 \x0c\x00"
        b"\x8c\tmax_bytes\x94J\x00\x00\x00@ub."
    )
    loaded = pickle.loads(stored)
    assert dataclasses.astuple(loaded) == (1, 256, 794_624, 2**30, 0, 0)
    counted = dataclasses.replace(loaded, hits=2, compiles=3)
    assert dataclasses.astuple(pickle.loads(pickle.dumps(counted))) == (
        1,
        256,
        794_624,
        2**30,
        2,
        3,
    )


@pytest.mark.parametrize("again", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_step_state_of_an_equinox_model_goes_on_from_a_copy(again):
    step = safetrain.train_step(lambda model, x: model(x).sum() ** 2, safetrain.radam(0.1))
    state, _ = step(step.init(eqx.nn.Linear(3, 2, key=jax.random.key(0))), jnp.ones(3))
    copied = again(state)
    ours, theirs = (step(each, jnp.ones(3))[0] for each in (copied, state))
    assert_same((ours.params, ours.opt_state), (theirs.params, theirs.opt_state), rtol=0, atol=0)


def test_a_dropped_copy_of_a_step_state_is_freed():
    step = safetrain.train_step(lambda model, x: model(x).sum(), safetrain.radam(0.1))
    state = step.init(eqx.nn.Linear(3, 2, key=jax.random.key(0)))
    gc.collect()
    before, copied = live_bytes(), copy.deepcopy(state)
    assert jax.tree.structure(copied) == jax.tree.structure(state)
    assert live_bytes() > before
    del copied
    gc.collect()
    assert live_bytes() == before


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


class NameWithSettings(str):
    scale = 1.0


@pytest.mark.parametrize("make_settings", [Settings, NameWithSettings])
@pytest.mark.parametrize("kind", ["nnx", "equinox leaf", "equinox static field"])
def test_a_copy_of_a_step_state_keeps_the_settings_that_it_had(kind, make_settings):
    class Frozen(eqx.Module):
        w: jax.Array
        settings: Settings = eqx.field(static=kind == "equinox static field")

    settings = make_settings()
    if kind == "nnx":
        model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        model.settings = settings
    else:
        model = Frozen(jnp.ones(()), settings)
    state = safetrain.train_step(lambda model, x: x, safetrain.radam(0.1)).init(model)
    copied = copy.deepcopy(state)
    settings.scale = 5.0
    assert copied.params.settings.scale == 1.0
