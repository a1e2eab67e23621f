import gc
import operator

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax as upstream
import pytest
from flax import serialization
from flax.training import train_state
from jax.extend.core import Jaxpr

import safetrain
from safetrain import TrainState, optax
from tests.probes import assert_same, compiles
from tests.training.common import X

SCALE = 1.0


def train(state):
    grads = jax.grad(lambda p: state.apply_fn(p, X).var())(state.params)
    return state.apply_gradients(grads=grads)


def create(kind, module, slope=1.0, lr=0.1):
    model = nn.Sequential(
        [nn.Dense(2, kernel_init=nn.initializers.normal(1.0)), lambda x: nn.relu(x) * slope * SCALE]
    )
    return kind.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=module.sgd(lr, 0.9)
    )


@pytest.mark.parametrize("module", [optax, upstream])
@pytest.mark.parametrize("kind", [TrainState, train_state.TrainState])
@pytest.mark.parametrize(("jit", "expected"), [(safetrain.jit, 0), (jax.jit, 1)])
def test_a_second_trial_is_traced_and_compiles_only_under_jaxs_jit(jit, expected, kind, module):
    traces = []
    step = jit(lambda state: traces.append(1) or train(state))
    step(step(create(kind, module)))
    state, traces[:] = create(kind, module), []
    with compiles() as names:
        step(step(state))
    assert (len(traces), len(names)) == (1, expected)


def test_a_sweep_keeps_one_trace():
    step = safetrain.jit(train)

    def jaxprs_after(trials):
        for _ in range(trials):
            step(create(TrainState, optax))
        gc.collect()
        return sum(isinstance(x, Jaxpr) for x in gc.get_objects())

    before = jaxprs_after(2)
    assert jaxprs_after(3) == before
    planted = step.trace(create(TrainState, optax))
    assert planted and jaxprs_after(0) > before


def test_create_keeps_what_it_is_given():
    class WithStats(TrainState):
        stats: dict

    apply_fn, tx = (lambda p, x: x), upstream.adam(0.1)
    params, stats = {"z": jnp.ones(2), "a": jnp.ones(3)}, {"mean": jnp.zeros(2)}
    state = WithStats.create(apply_fn=apply_fn, params=params, tx=tx, stats=stats)
    given = apply_fn, tx, params, stats
    assert all(map(operator.is_, (state.apply_fn, state.tx, state.params, state.stats), given))


@pytest.mark.parametrize("module", [optax, upstream])
def test_a_changed_closure_global_or_rate_is_seen(module, monkeypatch):
    steps = {TrainState: safetrain.jit(train), train_state.TrainState: jax.jit(train)}
    for scale, change in [(1.0, {}), (1.0, {"slope": 2.0}), (1.0, {"lr": 0.2}), (3.0, {})]:
        monkeypatch.setitem(globals(), "SCALE", scale)
        ours, theirs = (step(create(kind, module, **change)) for kind, step in steps.items())
        assert_same(serialization.to_state_dict(ours), serialization.to_state_dict(theirs))


def test_tied_weights_and_extra_fields_can_be_donated():
    class WithAverage(TrainState):
        average: dict

    tied = jnp.ones(3)
    params = {"a": tied, "b": tied}
    state = WithAverage.create(
        apply_fn=None, params=params, tx=upstream.contrib.dog(), average=params
    )
    state = jax.jit(lambda s: s.apply_gradients(grads=s.average), donate_argnums=0)(state)
    assert state.step == 1
