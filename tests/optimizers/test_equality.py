import copy
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safetrain import optax
from tests.optional_nnx import nnx
from tests.probes import assert_same, no_compiles

X = jnp.ones(2)


def test_call_forms_do_not_matter():
    assert (
        len({optax.adam(0.1), optax.adam(learning_rate=0.1), optax.adam(0.1, 0.9, eps=1e-8)}) == 1
    )


def test_different_values_are_never_equal():
    values = [1, 1.0, True, 0.0, -0.0, np.float32(1), jnp.float32(1), jnp.float32(2), np.ones(1)]
    optimizers = [
        *map(optax.scale, values),
        *(optax.sgd(optax.constant_schedule(value)) for value in values),
        *(optax.chain(optax.clip(1.0), optax.adam(value)) for value in values),
        *(optax.masked(optax.sgd(1.0), {"a": flag}) for flag in (True, False)),
        *(optax.MultiSteps(optax.sgd(1.0), k) for k in (1, 2)),
        *(optax.add_noise(1.0, 1.0, jax.random.key(seed)) for seed in (1, 2)),
        *(optax.inject_hyperparams(make)(1.0) for make in (optax.adam, optax.nadam)),
        *(optax.sgd(lambda n: value) for value in (1, 2)),
    ]
    assert all(a != b for i, a in enumerate(optimizers) for b in optimizers[:i])


@given(st.floats(width=32), st.floats(width=32))
def test_equal_exactly_when_the_numbers_are(a, b):
    make = lambda x: optax.adam(optax.linear_schedule(x, 0.0, 5))
    assert (make(a) == make(b)) == (repr(a) == repr(b))


def test_a_schedule_that_reads_a_changed_configuration_is_another_optimizer():
    config = types.SimpleNamespace(lr=0.1)
    schedule = lambda n: config.lr
    step = jax.jit(lambda tx: tx.update(X, tx.init(X))[0], static_argnums=0)
    tx = optax.sgd(schedule)
    assert tx == tx == copy.deepcopy(tx) != optax.sgd(schedule)
    assert optax.chain(tx) != optax.chain(tx)
    assert_same(step(optax.sgd(schedule)), X * -0.1)
    config.lr = 0.2
    assert_same(step(optax.sgd(schedule)), X * -0.2)


def test_optaxs_own_functions_are_plain_data():
    make = lambda skip: optax.MultiSteps(optax.sgd(0.1), 2, should_skip_update_fn=skip)
    assert make(optax.skip_not_finite) == make(optax.skip_not_finite) != make(None)


def test_building_one_reads_nothing_that_its_schedule_can_reach():
    class Untouchable:
        def __getattribute__(self, name):
            raise AssertionError(name)

    unrelated = Untouchable()
    tx = optax.sgd(lambda n: 0.1 if n < 9 else unrelated.rate)
    assert tx in {tx}


def test_a_deleted_hyperparameter_is_unequal():
    rate = jnp.float32(1) + 1
    tx = optax.scale(rate)
    rate.delete()
    assert tx == tx != optax.scale(jnp.float32(2))


def test_an_unpickled_optimizer_works():
    tx = optax.chain(optax.clip(0.5), optax.sgd(optax.constant_schedule(2.0)))
    tx = pickle.loads(pickle.dumps(tx))
    assert_same(tx.update(X, tx.init(X))[0], -X)


def test_a_rebuilt_optimizer_does_not_recompile_an_nnx_step():
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(X).sum())(model))

    def trial():
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        tx = optax.MultiSteps(optax.adamw(optax.cosine_decay_schedule(0.1, 9)), 2)
        step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))

    trial()
    with no_compiles():
        trial()


@pytest.mark.parametrize("make", [optax.contrib.prodigy, optax.contrib.cocob])
def test_state_is_donatable_beside_sharded_parameters(make):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
    params, tx = jax.device_put(jnp.ones(4), sharding), make()
    step = jax.jit(lambda p, s: tx.update(p, s, p), donate_argnums=(0, 1))
    carry = step(params, tx.init(params))
    with no_compiles():
        step(*carry)
