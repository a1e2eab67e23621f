"""JAX keeps for good what a trace has captured, if an exception ends it. We end some on purpose."""

import functools
import gc
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import safetrain
from safetrain._training import engine
from tests.optional_nnx import nnx, our_nnx
from tests.probes import assert_same

X = np.ones((64, 4), "f")


def outlives(use):
    table = jnp.ones(10_000)
    ref = weakref.ref(table)
    use(table)
    del table
    gc.collect(), gc.collect()
    return ref() is not None


def fail_in(jit, table):
    def fail(x):
        raise KeyError(x * table.sum())

    with pytest.raises(KeyError):
        jit(fail)(1.0)


def test_the_probe_sees_a_planted_leak():
    kept = []
    assert outlives(kept.append)


def test_a_function_that_raises():
    assert not outlives(lambda table: fail_in(safetrain.jit, table))


@pytest.mark.parametrize("disabled", [False, True])
def test_the_enclosing_trace_goes_on(disabled):
    def outer(x):
        y = jnp.sin(x) * jnp.asarray(X)
        with jax.disable_jit(disabled):
            fail_in(safetrain.jit, y)
        return y + 1

    assert_same(jax.jit(outer)(2.0), np.sin(2.0, dtype="f") * X + 1)


def test_a_predictor_that_finds_that_it_has_state():
    class Counter(nnx.Module):
        def __init__(self, table):
            self.count, self.scale = nnx.Variable(jnp.zeros(())), lambda x: x * table.sum()

        def __call__(self):
            self.count[...] += 1
            return self.scale(self.count[...])

    def use(table):
        with safetrain.inference(Counter(table)) as predict:
            assert [predict(), predict()] == [10_000, 20_000]
            with pytest.raises(safetrain.InvalidArgumentError, match="carries state"):
                jax.jit(lambda: predict())()

    assert not outlives(use)


@pytest.mark.parametrize(("steps", "stalls"), [(1, False), (8, False), (8, True)])
def test_a_fit_that_finds_that_frozen_arrays_change(steps, stalls, monkeypatch):
    monkeypatch.setattr(engine, "_STEPS_IF_SMALL", steps)
    monkeypatch.setattr(engine, "_control_flow_stalls", lambda array: stalls)

    def use(table):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs))
        safetrain.fit(
            lambda model, x: model(x).mean() * table.mean(),
            model,
            optax.sgd(0.1),
            X,
            batch_size=8,
            wrt=nnx.PathContains("kernel"),
        )

    assert not outlives(use)


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("disabled", [False, True])
def test_a_repeat_that_finds_that_it_carries_two_arguments(remat, disabled):
    class Block(nnx.Module):
        def __init__(self, shift):
            self.shift = shift

        def __call__(self, a, b):
            return self.shift(a), b * 2

    def use(table):
        deep = our_nnx.Repeat([Block(lambda a: a + table.mean())] * 2, 2, remat)

        def outer(x):
            y = x + 1
            with jax.disable_jit(disabled):
                return deep(y, y)

        assert_same(jax.jit(outer)(X), (X + 3, 4 * (X + 1)))

    assert not outlives(use)


def test_a_constant_cached_in_an_abandoned_trace_stays_readable():
    table = functools.cache(lambda: jnp.asarray(np.arange(3, dtype="f")))

    def branches(x):
        y = x * table()
        return y if y.sum() > 0 else -y

    with pytest.raises(jax.errors.TracerBoolConversionError):
        safetrain.jit(branches)(jnp.ones(3))
    assert branches(jnp.ones(3)).tolist() == [0, 1, 2]


def test_a_repeat_whose_block_caches_a_constant():
    table = functools.cache(lambda: jnp.asarray(np.arange(3, dtype="f")))

    class Block(nn.Module):
        def __call__(self, x, count):
            return x + table(), count + 1

    x, count = safetrain.Repeat(Block(), 2).apply({}, jnp.ones(3), 0.0)
    assert (x.tolist(), count) == ([1, 3, 5], 2)
