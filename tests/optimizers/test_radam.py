import decimal
import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

from safetrain import radam, scale_by_radam
from tests.optional_nnx import nnx
from tests.probes import assert_same, compiles, gc_off, live_bytes, no_compiles

PARAMS = {"w": jnp.array([1.0, -2.0, 3.0]), "none": None}


def reference(grads, b1, b2, nesterov):
    """The paper's algorithm in float64, with its one cancelling term in 50 digits."""
    mu = nu = 0.0
    for t, g in enumerate(np.asarray(grads, np.float64), 1):
        mu, nu = b1 * mu + (1 - b1) * g, b2 * nu + (1 - b2) * g * g
        step = mu / (1 - b1**t)
        if nesterov:
            step = b1 * mu / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        with decimal.localcontext(prec=50):
            b = decimal.Decimal(b2)
            top = 2 / (1 - b) - 1
            rho = top - 2 * t * b**t / (1 - b**t)
            if rho >= 5:
                r = ((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho)).sqrt()
                step = float(r) * step / (np.sqrt(nu / float(1 - b**t)) + 1e-8)
        yield step


def trajectory(tx, grads):
    return jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]


def gradients(steps, dtype="f"):
    return jnp.asarray(np.random.default_rng(0).uniform(0.5, 2, (steps, 4)).astype(dtype))


@pytest.mark.parametrize("b2", [0.3, 0.9, 0.99, 0.999, 0.9999, 0.99999])
@pytest.mark.parametrize(("b1", "nesterov"), [(0.9, False), (0.9, True), (0.0, False)])
def test_close_to_float64_at_every_step(b1, b2, nesterov):
    grads = gradients(20_000 if b1 == 0 else 1000)
    ours = trajectory(scale_by_radam(b1, b2, nesterov=nesterov), grads)
    np.testing.assert_allclose(ours, list(reference(grads, b1, b2, nesterov)), rtol=2e-5)


def test_float64_is_accurate_too():
    with jax.enable_x64():
        grads = gradients(200, "d")
        ours = trajectory(scale_by_radam(b2=0.99), grads)
    np.testing.assert_allclose(ours, list(reference(grads, 0.9, 0.99, False)), rtol=1e-12)


def test_signatures_and_checkpoints_are_optaxs():
    for ours, theirs in [(radam, optax.radam), (scale_by_radam, optax.scale_by_radam)]:
        described = [
            [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
            for f in (ours, theirs)
        ]
        assert described[0] == described[1]
    ours, theirs = (
        make(optax.linear_schedule(0.1, 0, 99), b2=0.9) for make in (radam, optax.radam)
    )
    state, their_update = ours.init(PARAMS), jax.jit(theirs.update)
    for _ in range(8):
        loaded = serialization.from_bytes(theirs.init(PARAMS), serialization.to_bytes(state))
        expected = their_update(PARAMS, loaded)
        assert_same(ours.update(PARAMS, state), expected, rtol=1e-4)
        state = expected[1]


def plain_loop(tx):
    state = [tx.init(PARAMS)]
    return lambda: state.append(tx.update(PARAMS, state.pop(), PARAMS)[1])


def train_state_loop(tx):
    state = [TrainState.create(apply_fn=None, params=PARAMS, tx=tx)]
    return lambda: state.append(state.pop().apply_gradients(grads=PARAMS))


def nnx_loop(tx):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer, grads = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.state(nnx.clone(model))
    return lambda: optimizer.update(model, grads)


LOOPS = {
    "alone": lambda: plain_loop(radam(0.1)),
    "chain": lambda: plain_loop(optax.chain(optax.clip(1.0), radam(0.1))),
    "inject": lambda: plain_loop(optax.inject_hyperparams(radam)(0.1)),
    "python schedule": lambda: plain_loop(radam(lambda n: 0.1 if n < 4 else math.cos(n))),
    "power schedule": lambda: plain_loop(radam(lambda n: 0.99**n)),
    "train state": lambda: train_state_loop(radam(0.1)),
    "nnx": lambda: nnx_loop(radam(0.1)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_no_compiles_and_flat_memory(name):
    step = LOOPS[name]()
    step(), step()
    with gc_off():
        before = live_bytes()
        with no_compiles():
            for _ in range(10):
                step()
        assert name == "nnx" or live_bytes() == before  # NNX's own cycles wait for a collection.


def test_the_probe_sees_upstreams_leak():
    step = plain_loop(optax.radam(0.1, b2=0.9991))
    with jax.numpy_rank_promotion("warn"), compiles() as names:  # A setting with an empty cache.
        for _ in range(8):
            step()
    assert sum("integer_pow" in name for name in names) >= 6


@pytest.mark.full
def test_gradients_through_the_optimizer():
    grads = gradients(9, "d").at[:, 0].set(0)

    def total(lr, b1, b2, scale):
        return trajectory(radam(lr, b1, b2), grads.astype(lr.dtype) * scale).sum()

    point = [0.1, 0.9, 0.99, 1.5]
    with jax.debug_nans():
        ours = jax.grad(total, range(4))(*map(jnp.float32, point))
    with jax.enable_x64():
        total, point = jax.jit(total), np.array(point)
        exact = [(total(*point + h) - total(*point - h)) / 2e-6 for h in np.eye(4) * 1e-6]
    np.testing.assert_allclose(ours, exact, rtol=2e-3, atol=1e-4)


def test_clean_under_debug_nans_op_by_op():
    step = plain_loop(radam(0.1))
    with jax.debug_nans(), jax.debug_infs(), jax.disable_jit():
        assert [step() for _ in range(7)] == [None] * 7


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
def test_dtypes_are_kept(dtype):
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        grads = jnp.asarray(np.asarray(gradients(8)) * (1j if "c" in dtype else 1), dtype)
        tx = radam(0.1, b2=0.9)
        ours = trajectory(tx, grads)
        state = tx.update(grads[0], tx.init(grads[0]))[1][0]
    assert ours.dtype == state.mu.dtype == state.nu.dtype == dtype
    expected = 0.1 * np.array(list(reference(gradients(8), 0.9, 0.9, False)))
    np.testing.assert_allclose(abs(np.asarray(ours)).astype(float), expected, rtol=3e-2)


def test_vmap_over_learning_rates_and_sharded_leaves():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
    grads = jax.device_put(jnp.arange(4.0), sharding)
    step = lambda lr: radam(lr).update(grads, radam(lr).init(grads))[0]
    assert step(0.5).sharding == sharding
    assert_same(jax.vmap(step)(jnp.array([0.5, 1.0])), jnp.stack([grads / -2, -grads]))
    assert not grads.is_deleted()


def test_a_square_that_overflows_gives_no_nan():
    assert np.isfinite(trajectory(radam(0.1), jnp.full((9, 1), 1e25))).all()


def test_bad_hyperparameters():
    with pytest.raises(ValueError, match="b2 must be"):
        radam(0.1, b2=1.0)
    half = jnp.ones(2, jnp.float16)
    with pytest.raises(ValueError, match="eps=1e-08"):
        radam(0.1).update(half, radam(0.1).init(half))
