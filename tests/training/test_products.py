"""A wide model with a small batch, whose gradients are checked through their factors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from safetrain import NonFiniteLossError, clear_cache, fit
from safetrain._compile.programs import Program
from safetrain._training import products

WIDTH, LAYERS = 512, 5  # Over the size up to which a step is replayed.
RNG = np.random.default_rng(0)
PARAMS = [(RNG.normal(size=(WIDTH, WIDTH)) / 23).astype("f") for _ in range(LAYERS)]
X = RNG.normal(size=(20, WIDTH)).astype("f")


def loss(params, x):
    for i, w in enumerate(params):
        x = jnp.tanh(x @ w.T if i % 2 else jnp.dot(x, w))
    return (x**2).mean()


def train(loss_fn, data, tx):
    return fit(loss_fn, PARAMS, tx, data, batch_size=8, shuffle=False)


def by_hand(loss_fn, data, tx):
    params, state = PARAMS, tx.init(PARAMS)
    for start in range(0, len(data), 8):
        updates, state = tx.update(jax.grad(loss_fn)(params, data[start : start + 8]), state)
        params = optax.apply_updates(params, updates)
    return params


def test_it_trains_as_a_loop_does():
    tx = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.9))
    with jax.checking_leaks():
        result = train(loss, X, tx)
    np.testing.assert_allclose(result.params, by_hand(loss, X, tx), atol=1e-7)
    assert abs(result.params[0] - PARAMS[0]).max() > 1e-5


def test_it_holds_one_gradient_at_a_time(monkeypatch):
    def temporaries():
        sizes, make = [], Program._jit

        def measuring(program):
            jitted = make(program)

            def call(*args):
                if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args)):
                    sizes.append(jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes)
                return jitted(*args)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(Program, "_jit", measuring)
            fit(loss, PARAMS, optax.adam(1e-3), X[:16], batch_size=4)
        return max(sizes) / PARAMS[0].nbytes

    try:
        assert temporaries() < 2
        monkeypatch.setattr(products, "_LEAST_ELEMENTS", 1 << 30)
        assert temporaries() >= LAYERS
    finally:
        clear_cache()


def with_slope(slope):
    """A finite loss, whose gradient for each layer is `slope` times the sum of the batch's rows."""

    @jax.custom_jvp
    def flat(y):
        return jnp.zeros_like(y)

    flat.defjvp(lambda primals, tangents: (flat(*primals), tangents[0] * slope))
    return lambda params, x: sum(flat(x @ w).sum() for w in params)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_gradient_that_is_not_finite_leaves_the_last_good_state(bad):
    data, loss_fn, tx = X.copy(), with_slope(1e10), optax.sgd(1e-12)
    data[9, 3] = bad
    with pytest.raises(NonFiniteLossError) as caught:
        train(loss_fn, data, tx)
    assert caught.value.step == 2
    np.testing.assert_allclose(
        caught.value.last_good.params, by_hand(loss_fn, X[:8], tx), atol=1e-6
    )


def test_huge_factors_with_a_finite_product_do_not_stop_it():
    loss_fn, tx = with_slope(1e35), optax.sgd(1e-37)
    np.testing.assert_allclose(train(loss_fn, X, tx).params, by_hand(loss_fn, X, tx), atol=1e-6)
