"""`fit` hides no error, drops no mask, and leaves the caller's arrays as they were."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import safetrain
from safetrain import InvalidArgumentError, NonFiniteLossError, fit
from tests.probes import no_compiles
from tests.training.common import ONES, distance

SGD = optax.sgd(0.1)


def with_update(update):
    return optax.GradientTransformationExtraArgs(lambda params: (), update)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda value: {}["value"], KeyError),
        (lambda value: value + "text", TypeError),
        (lambda value: (lambda loss: loss)(value=value), TypeError),
    ],
)
def test_a_fault_in_the_branch_that_uses_a_keyword_is_raised(fault, kind):
    def update(grads, state, params, value=None, **others):
        return grads if value is None else fault(value), state

    with pytest.raises(kind):
        fit(distance, 0.0, optax.chain(with_update(update), SGD), ONES)


def only_value(grads, state, params, value=1.0):
    return -value * grads, state


def checks_its_keywords(grads, state, params, value=1.0, **others):
    if others:
        raise ValueError(f"It takes only 'value', and got {list(others)}.")
    return only_value(grads, state, params, value)


@pytest.mark.parametrize("update", [only_value, checks_its_keywords, jax.jit(only_value)])
def test_only_refused_keywords_are_withdrawn(update):
    assert fit(distance, 3.0, with_update(update), ONES).params == 3 - 4 * 4


MASKED = np.ma.masked_equal(np.float32([1, -999]), -999)
MOMENTUM, STATE = optax.trace(0.9), optax.TraceState(MASKED)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("data", lambda: fit(distance, 0.0, SGD, MASKED)),
        ("a batch of data", lambda: fit(distance, 0.0, SGD, iter([ONES, MASKED]))),
        ("validation_data", lambda: fit(distance, 0.0, SGD, ONES, validation_data=MASKED)),
        ("params/w", lambda: fit(distance, {"w": MASKED}, SGD, ONES)),
        ("model_state", lambda: fit(distance, 0.0, SGD, ONES, model_state=MASKED)),
        ("opt_state/trace", lambda: fit(distance, MASKED.data, MOMENTUM, ONES, opt_state=STATE)),
        ("params", lambda: safetrain.train_step(distance, SGD).init(MASKED)),
        ("data", lambda: safetrain.inference(jnp.multiply, 1.0).batched(MASKED)),
        ("variables", lambda: safetrain.inference(jnp.multiply, MASKED)),
        ("batch", lambda: safetrain.pad_to_bucket(MASKED, axis=0)),
    ],
)
def test_a_masked_array_is_refused(name, call):
    with pytest.raises(InvalidArgumentError, match=f"^{name} is a NumPy masked array.*filled"):
        call()


def test_an_overflow_is_seen_beside_a_constant_infinity():
    objective = lambda w, x: w[0] * 1e30 + jnp.exp(w[1])
    params = np.float32([1, -np.inf])
    assert fit(objective, params, optax.sgd(1e-30), ONES).params[1] == -np.inf
    with pytest.raises(NonFiniteLossError) as caught:
        fit(objective, params, optax.sgd(1e30), ONES)
    assert caught.value.last_good.params.tolist() == params.tolist()


def test_a_constant_infinity_does_not_pass_for_an_optimizer_that_absorbs_nans():
    objective = lambda w, x: jnp.sqrt(w[0] * x).sum() + jnp.exp(w[1])
    tx = optax.sgd(lambda count: jnp.nan_to_num(0.1 * count / count))
    with pytest.raises(NonFiniteLossError) as caught:
        fit(objective, np.float32([1, -np.inf]), tx, np.float32([1, 0, 1]), 1, 1, False)
    assert (caught.value.step, caught.value.last_good.steps) == (2, 1)


def test_a_warm_start_that_init_gives_only_once_survives():
    saved = jnp.full(300_000, 0.5)
    once = [optax.TraceState(saved)]
    tx = MOMENTUM._replace(init=lambda params: once.pop() if once else MOMENTUM.init(params))
    result = fit(lambda w, x: 0 * w.sum(), jnp.zeros(300_000), tx, ONES)
    assert np.allclose(result.params, 0.45) and (saved == 0.5).all()


MESH = jax.sharding.Mesh(jax.devices("cpu"), "x")
USES = {
    "planted": lambda x, folder: np.asarray(x),
    "data": lambda x, folder: fit(distance, 0.0, SGD, x, checkpoint_dir=folder),
    "loader": lambda x, folder: fit(distance, 0.0, SGD, [x], mesh=MESH, checkpoint_dir=folder),
    "params": lambda x, folder: fit(distance, x, SGD, ONES, checkpoint_dir=folder, to_host=True),
    "batched": lambda x, folder: safetrain.inference(jnp.multiply, 1.0).batched(x),
    "bucket": lambda x, folder: safetrain.pad_to_bucket(x, axis=0),
}


@pytest.mark.parametrize("use", USES)
def test_no_host_copy_stays_on_the_callers_array(use, tmp_path):
    array = jax.device_put(ONES, jax.NamedSharding(MESH, jax.P("x")))
    USES[use](array, tmp_path)
    assert (array._npy_value is not None) == (use == "planted")


def test_fetching_a_sharded_array_of_a_new_shape_compiles_nothing():
    values = np.arange(4 * 131, dtype="f")
    array = jax.device_put(values, jax.NamedSharding(MESH, jax.P("x")))
    predict = safetrain.inference(jnp.multiply, 2.0)
    predict.batched(values, batch_size=64)
    with no_compiles():
        assert (predict.batched(array, batch_size=64) == 2 * values).all()
