import flax.linen as nn
import jax
import jax.numpy as jnp
import optax as upstream
import pytest
from flax import serialization
from flax.training import train_state

from safetrain import TrainState, optax
from tests.probes import assert_same, compiles
from tests.training.common import X

SCALE = 1.0


@jax.jit
def step(state):
    grads = jax.grad(lambda p: state.apply_fn(p, X).var())(state.params)
    return state.apply_gradients(grads=grads)


def create(kind, module, slope=1.0, lr=0.1):
    model = nn.Sequential(
        [nn.Dense(2, kernel_init=nn.initializers.normal(1.0)), lambda x: nn.relu(x) * slope * SCALE]
    )
    return kind.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=module.sgd(lr, 0.9)
    )


@pytest.mark.parametrize(
    ("kind", "module", "expected"),
    [(TrainState, optax, 0), (TrainState, upstream, 0), (train_state.TrainState, upstream, 1)],
)
def test_compiles_in_a_second_trial(kind, module, expected):
    step(create(kind, module))
    with compiles() as names:
        step(step(create(kind, module)))
    assert len(names) == expected


@pytest.mark.parametrize("module", [optax, upstream])
def test_a_changed_closure_global_or_rate_is_seen(module, monkeypatch):
    for scale, change in [(1.0, {}), (1.0, {"slope": 2.0}), (1.0, {"lr": 0.2}), (3.0, {})]:
        monkeypatch.setitem(globals(), "SCALE", scale)
        ours, theirs = (
            step(create(kind, module, **change)) for kind in (TrainState, train_state.TrainState)
        )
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
