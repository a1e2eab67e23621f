"""What is trained, what the loss is a mean over, and what the optimizer is given."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import safetrain
from safetrain import InvalidArgumentError, fit
from tests.optional_nnx import needs_nnx, nnx
from tests.probes import assert_same, live_bytes
from tests.training.common import DATA, X, batches, loss, module_loss, network, start

ADAMW = optax.adamw(0.05, weight_decay=0.1)


@pytest.mark.full
@pytest.mark.parametrize(
    ("wrap", "pick"),
    [
        (lambda m: {"net": m, "scale": 1.0}, lambda p: p["net"]),
        (lambda m: (network(1), [m]), lambda p: p[1][0]),
    ],
    ids=["dict", "tuple"],
)
def test_a_module_in_a_pytree_is_trained_as_it_is_alone(wrap, pick):
    run = functools.partial(fit, tx=ADAMW, data=DATA, epochs=3, batch_size=11, validation_data=DATA)
    alone = run(module_loss, network())
    inside = run(lambda p, batch: module_loss(pick(p), batch), wrap(network()))
    assert_same(nnx.state(pick(inside.params)), nnx.state(alone.params))
    assert_same(inside.history, alone.history)


def test_a_layer_that_two_modules_share_stays_one():
    trunk = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    pair = {name: nnx.Sequential(trunk) for name in ("actor", "critic")}
    both = lambda p, b: module_loss(p["actor"], b) + module_loss(p["critic"], b)
    result = fit(both, pair, optax.sgd(0.05), DATA, 2).params
    assert result["actor"].layers[0] is result["critic"].layers[0]
    expected = fit(module_loss, trunk, optax.sgd(0.1), DATA, 2).params
    assert_same(nnx.state(result["actor"].layers[0]), nnx.state(expected))


def test_wrt_is_nnxs_own(either_step):
    model = network()
    call = module_loss, model, ADAMW, batches(11), 2
    result = fit(*call, wrt=nnx.LoRAParam, keep_opt_state=True)
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.LoRAParam)
    gradient = nnx.grad(module_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))
    for batch in batches(11) * 2:
        optimizer.update(model, gradient(model, batch))
    assert_same(nnx.state(result.params), nnx.state(model), atol=1e-5)
    assert_same(jax.tree.leaves(result.opt_state), jax.tree.leaves(optimizer.opt_state), atol=1e-5)


@pytest.mark.parametrize("trains", [False, True])
def test_frozen_weights_are_not_copied(trains):
    params, seen = {"head": start(), "base": {"large": jnp.ones(1 << 18)}}, []
    objective = lambda p, batch: loss(p["head"], batch) * p["base"]["large"].mean()
    before, watch = live_bytes(), lambda *_: seen.append(live_bytes())
    options = {"wrt": {"head": True, "base": trains}, "callback": watch, "on_step": watch}
    result = fit(objective, params, ADAMW, batches(11), **options)
    assert (max(seen) - before > 1 << 19) == trains
    assert (result.params["base"]["large"] is params["base"]["large"]) != trains
    assert not params["base"]["large"].is_deleted()


@pytest.mark.parametrize(("size", "accumulate"), [(2, 3), (4, 2), (5, 2)])
def test_a_masked_loss_does_not_depend_on_the_batch_size(size, accumulate):
    mask = np.arange(4) < np.array([0, 0, 1, 4, 2, 3])[:, None]  # The first batch may be empty.
    data = X[:6], mask
    objective = lambda w, b: ((w - b[0]) ** 2 * b[1]).sum() / b[1].sum()
    options = {"accumulate": accumulate, "weight_fn": lambda b: b[1].sum(), "validation_data": data}
    result = fit(objective, 5.0, optax.sgd(0.5), data, 1, size, False, **options)
    kept = X[:6][mask]
    expected = kept.mean(), ((5 - kept) ** 2).mean(), kept.var()
    got = float(result.params), *result.history["loss"], *result.history["val_loss"]
    assert got == pytest.approx(expected, rel=1e-5)


def test_a_schedule_free_optimizer_can_be_evaluated_and_continued():
    tx = optax.contrib.schedule_free_adamw(0.1)
    run = functools.partial(fit, loss, tx=tx, data=batches(11), keep_opt_state=True)
    first = run(start(), epochs=1)
    later, whole = run(first.params, epochs=2, opt_state=first.opt_state), run(start(), epochs=3)
    evaluated = lambda r: optax.contrib.schedule_free_eval_params(r.opt_state, r.params)
    assert_same(evaluated(later), evaluated(whole))
    assert loss(evaluated(whole), DATA) < loss(evaluated(first), DATA)
    assert run(start(), keep_opt_state=False).opt_state is None


def test_arrays_that_init_was_given_survive():
    anchor, rates = jnp.ones((600, 600)), jnp.full((600, 600), 0.1, jnp.float32)
    pull = lambda g, state, p: (g + p - state[0], state)

    def init(params):
        zeros = jnp.zeros_like(params)
        return anchor, jax.device_put(anchor), zeros, zeros, jnp.zeros_like(params), params

    tx = optax.chain(
        optax.GradientTransformation(init, pull), optax.inject_hyperparams(optax.sgd)(rates)
    )
    result = fit(lambda p, b: 0 * p.sum(), jnp.zeros((600, 600)), tx, DATA, 2)
    assert np.allclose(result.params, 0.19)
    assert (anchor == 1).all() and (rates == np.float32(0.1)).all()


@pytest.mark.parametrize("bind", [functools.partial, jax.tree_util.Partial])
def test_a_bound_train_flag_is_kept(bind):
    objective = lambda p, batch, train: 0 * p + train
    result = fit(bind(objective, train=False), 0.0, ADAMW, DATA)
    assert result.history["loss"] == [0]


def nan_gradient(p, x):
    return jnp.sqrt(p * x).sum()


@pytest.mark.parametrize(
    "schedule",
    [
        lambda n: 0.1 * jax.nn.softplus(n / 2),
        lambda n: jnp.nan_to_num(0.1 * n / n),
        lambda n: 0.1 * jnp.logaddexp(n / 2, 1.0),
    ],
)
def test_a_schedules_own_test_for_nan_does_not_switch_the_check_off(schedule):
    with pytest.raises(safetrain.NonFiniteLossError) as caught:
        fit(nan_gradient, 1.0, optax.sgd(schedule), np.float32([1, 0, 1]), 1, 1, False)
    assert (caught.value.step, caught.value.last_good.steps) == (2, 1)


def test_zero_nans_gets_its_nans():
    tx = optax.chain(optax.zero_nans(), optax.sgd(0.1))
    assert fit(nan_gradient, 1.0, tx, np.float32([1, 0]), 1, 1).params == pytest.approx(0.95)


@pytest.mark.parametrize(("dtype", "large"), [(jnp.float16, 6e4), (jnp.float32, 3e38)])
def test_finite_gradients_with_an_infinite_sum_are_finite(dtype, large):
    tx = optax.chain(optax.clip(1.0), optax.sgd(1.0))
    result = fit(lambda p, b: (p * large).sum(), jnp.zeros(8, dtype), tx, DATA)
    assert result.params.tolist() == [-1] * 8


def test_chained_optimizers_get_all_that_each_needs():
    tx = optax.chain(optax.contrib.sophia(0.05), optax.contrib.reduce_on_plateau())
    result = fit(loss, start(), tx, DATA, 3, keep_opt_state=True)
    assert result.opt_state[1].best_value == pytest.approx(min(result.history["loss"]))
    assert result.history["loss"][2] < result.history["loss"][0]


@pytest.mark.full
def test_memory_kinds_are_kept(either_step, tmp_path):
    whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P())
    places = {"w": whole.with_memory_kind("pinned_host"), "b": whole}
    result = fit(loss, jax.device_put(start(), places), ADAMW, DATA, 1, 8, checkpoint_dir=tmp_path)
    result = fit(loss, result.params, ADAMW, DATA, 2, 8, checkpoint_dir=tmp_path)
    assert {name: x.sharding for name, x in result.params.items()} == places
    assert_same(result.params, fit(loss, start(), ADAMW, DATA, 2, 8).params)


def test_a_loss_that_reads_another_steps_consumed_state_is_explained():
    first = safetrain.train_step(loss, ADAMW)
    other = first.init(start())
    second = safetrain.train_step(lambda p, b: loss(p, b) + other.params["w"].sum(), ADAMW)
    state, _ = second(second.init(start()), DATA)
    first(other, DATA)
    with pytest.raises(InvalidArgumentError, match="batch"):
        second(state, DATA)
    assert not state.params["w"].is_deleted()
    with pytest.raises(InvalidArgumentError, match="batch holds arrays of state"):
        safetrain.train_step(lambda p, b: loss(p, b[0]) * b[1].sum(), ADAMW)(
            state, (DATA, state.params["w"])
        )


def dropping(seed):
    mlp = eqx.nn.MLP(X.shape[1], X.shape[1], 4, 1, key=jax.random.key(seed))
    return eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.5)])


def run_dropping(model, x):
    return jax.vmap(lambda row: model(row, key=jax.random.key(0)))(x)


@pytest.mark.full
@pytest.mark.parametrize(
    ("build", "run"), [(network, lambda model, x: model(x)), (dropping, run_dropping)]
)
def test_another_steps_state_can_be_passed_in_the_batch(build, run):
    distance = lambda one, other: ((run(one, X) - run(other, X)) ** 2).mean()
    step = safetrain.train_step(lambda model, other: distance(model, other.params), ADAMW)
    first, second = step.init(build(0)), step.init(build(1))
    for _ in range(3):
        expected = distance(first.params, second.params)
        first, metrics = step(first, second)
        assert_same(metrics["loss"], expected, rtol=1e-5)
        first, second = second, first


def test_an_equinox_model_is_validated_in_inference_mode():
    class Model(eqx.Module):
        inner: eqx.Module

        def inference(self, x):
            return run_dropping(self.inner, x)

    size = lambda model, x: (model.inference(x) ** 2).mean()
    result = fit(size, Model(dropping(0)), ADAMW, X, validation_data=X)
    expected = float(size(Model(eqx.nn.inference_mode(result.params.inner)), X))
    assert result.history["val_loss"] == pytest.approx([expected], rel=1e-5)
    assert expected != pytest.approx(float(size(result.params, X)), rel=1e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 1, "steps": 2}, "both given"),
        ({"steps": 0}, "steps must"),
        ({"on_step": 1}, "on_step must"),
        ({"wrt": {"w": True}}, "wrt"),
        pytest.param({"wrt": nnx.LoRAParam}, "wrt", marks=needs_nnx),
        ({"wrt": False}, "nothing to train"),
        ({"weight_fn": lambda b: b[0][:, 0]}, "one number"),
        ({"weight_fn": lambda b: -1}, "negative"),
        ({"opt_state": optax.sgd(0.1).init(start())}, "opt_state does not fit"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(InvalidArgumentError, match=message):
        fit(loss, start(), ADAMW, DATA, **change)
