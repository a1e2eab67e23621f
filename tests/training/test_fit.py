import io
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import safetrain
from safetrain import fit
from tests.optional_nnx import nnx
from tests.probes import assert_same, compiles, no_compiles
from tests.training.common import DATA, X, Y, batches, loss, noisy_loss, start

ADAM = optax.adam(0.05)


def by_hand(tx, size, epochs):
    @jax.jit
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        extra = {"value": value, "grad": grads, "value_fn": lambda p: loss(p, batch)}
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state, value

    params, state, history = start(), tx.init(start()), []
    for _ in range(epochs):
        history.append(0.0)
        for batch in batches(size):
            params, state, value = step(params, state, batch)
            history[-1] += float(value) * len(batch[0]) / len(X)
    return params, history


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (DATA, {"batch_size": 8}),
        (jax.device_put(DATA), {"batch_size": 8}),
        (batches(8), {}),
        (DATA, {"batch_size": 4, "accumulate": 2}),
        (batches(4), {"accumulate": 2}),
    ],
)
def test_same_as_a_hand_loop_with_a_short_last_batch(data, options, either_step):
    result = fit(loss, start(), ADAM, data, epochs=3, shuffle=False, **options)
    assert_same((result.params, result.history["loss"]), by_hand(ADAM, 8, 3), atol=1e-5)
    assert (result.steps, type(result.history["loss"][0])) == (9, float)


@pytest.mark.full
@pytest.mark.parametrize(
    "tx",
    [
        optax.lbfgs(),
        optax.polyak_sgd(0.1),
        optax.chain(optax.monitor({"norm": optax.tree.norm}), ADAM),
        safetrain.optax.MultiSteps(safetrain.radam(0.1), 2),
    ],
    ids=["value_fn", "value", "growing state", "ours"],
)
def test_optimizers_with_special_needs(tx):
    result = fit(loss, start(), tx, DATA, epochs=2, batch_size=11, shuffle=False)
    assert_same(result.params, by_hand(tx, 11, 2)[0], atol=1e-4)


@pytest.mark.parametrize("name", ["sophia", "sam", "lookahead"])
def test_optimizers_with_other_conventions(name):
    params, objective = start(), loss
    if name == "lookahead":
        tx, params = optax.lookahead(ADAM, 2, 0.5), optax.LookaheadParams.init_synced(params)
        objective = lambda p, batch: loss(p.fast, batch)
    elif name == "sam":
        tx = optax.contrib.sam(ADAM, optax.sgd(0.01), opaque_mode=True)
    else:
        tx = optax.contrib.sophia(0.05)
    history = fit(objective, params, tx, DATA, epochs=8).history["loss"]
    assert history[-1] < 0.9 * history[0]


@pytest.mark.full
def test_a_large_model_is_the_same_as_a_hand_loop(either_step):
    params = {**start(), "unused": jnp.zeros((1 << 20) + 1)}
    result = fit(loss, params, ADAM, DATA, epochs=3, batch_size=8, shuffle=False)
    del result.params["unused"]
    assert_same((result.params, result.history["loss"]), by_hand(ADAM, 8, 3), atol=1e-5)


def test_shuffling_is_seeded_and_visits_each_example_once():
    def orders(seed):
        seen = []

        def spy(params, rows):
            jax.debug.callback(lambda rows: seen.extend(rows.tolist()), rows, ordered=True)
            return params**2

        fit(spy, 1.0, ADAM, np.arange(300), epochs=2, batch_size=4, seed=seed)
        jax.effects_barrier()
        return seen[:300], seen[300:]

    first, second = orders(0)
    assert sorted(first) == sorted(second) == list(range(300))
    assert first != second
    assert (first, second) == orders(0) != orders(1)


def test_linen_with_dropout_batch_norm_metrics_and_validation():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(4)(nn.Dropout(0.1, deterministic=not train)(nn.BatchNorm(not train)(x)))

    def objective(params, batch, state, key, train):
        y, state = Net().apply(
            {"params": params, **state},
            batch[0],
            train,
            rngs={"dropout": key},
            mutable="batch_stats",
        )
        return (
            jnp.mean((y - batch[1]) ** 2),
            state,
            {"first": batch[0][:, 0], "draw": jax.random.uniform(key)},
        )

    state = Net().init(jax.random.key(0), X, False)
    params = state.pop("params")
    result = fit(objective, params, ADAM, DATA, 3, 8, model_state=state, validation_data=DATA)
    y = Net().apply({"params": result.params, **result.model_state}, X, False)
    assert result.history["val_loss"][-1] == pytest.approx(float(np.mean((y - Y) ** 2)), rel=1e-5)
    assert result.history["first"] == pytest.approx([X[:, 0].mean()] * 3, abs=1e-6)
    assert len(set(result.history["draw"])) == 3
    assert result.model_state["batch_stats"]["BatchNorm_0"]["mean"].any()


def test_nnx_is_trained_as_its_own_loop_would_and_left_alone(either_step):
    def build():
        rngs = nnx.Rngs(0)
        layers = (
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.2, rngs=rngs),
            nnx.Linear(4, 4, rngs=rngs),
        )
        return nnx.Sequential(*layers)

    objective = lambda model, batch: jnp.mean((model(batch[0]) - batch[1]) ** 2)
    model = build()
    result = fit(objective, model, ADAM, DATA, 1, 11, False, validation_data=DATA)
    assert_same(nnx.state(model), nnx.state(build()))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    for batch in batches(11):
        optimizer.update(model, nnx.grad(objective)(model, batch))
    assert_same(nnx.state(result.params), nnx.state(model), atol=1e-5)
    model.eval()
    assert result.history["val_loss"] == pytest.approx([float(objective(model, DATA))], rel=1e-5)


@pytest.mark.full
def test_equinox_integer_and_complex_leaves():
    model = eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.25), jnp.arange(4), 1j

    def objective(model, batch):
        return (
            jnp.mean((jax.vmap(model[0])(batch[0])[:, model[2]] - batch[1]) ** 2)
            + abs(model[3]) ** 2
        )

    result = fit(objective, model, optax.adamw(0.05), DATA, epochs=10)
    assert objective(result.params, DATA) < 0.7 * objective(model, DATA)
    assert (result.params[1].p, result.params[2].tolist()) == (0.25, [0, 1, 2, 3])
    assert abs(result.params[3]) < 0.6


@pytest.mark.parametrize("to_host", [False, True])
def test_early_stopping_restores_the_best_epoch(to_host):
    seen = []
    target = lambda params, batch: ((params - batch) ** 2).mean()
    result = fit(
        *(target, 0.0, optax.sgd(0.1), np.ones(2, "f"), 50),
        validation_data=np.full(2, 0.5, "f"),
        patience=2,
        callback=lambda *args: seen.append(args),
        to_host=to_host,
    )
    assert (result.best_epoch, len(result.history["loss"])) == (2, 5)
    assert result.params == seen[2][2] == pytest.approx(1 - 0.8**3)
    assert isinstance(result.params, np.ndarray) == to_host
    assert [epoch for epoch, *_ in seen] == [0, 1, 2, 3, 4]


def test_a_callback_can_stop_and_a_terminal_gets_a_bar(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    assert fit(loss, start(), ADAM, DATA, 9, callback=lambda epoch, *_: epoch == 1).steps == 2
    assert "2/9" in screen.getvalue()


def test_a_second_fit_compiles_nothing_and_a_short_batch_one_program():
    def trial(rows, lr):
        model, weights = (
            nn.Sequential([nn.Dense(5), lambda x: nn.relu(x), nn.Dense(4)]),
            jnp.asarray(X[0] * lr),
        )
        objective = lambda p, batch: jnp.mean(weights * (model.apply(p, batch[0]) - batch[1]) ** 2)
        tx = optax.inject_hyperparams(optax.adam)(lr)
        return fit(objective, model.init(jax.random.key(0), X), tx, (X[:rows], Y[:rows]), 2, 8)

    first = trial(16, 0.1)
    with compiles() as names:
        trial(22, 0.1)
    assert len(names) == 1
    with no_compiles():
        assert trial(16, 0.2).history != first.history


def test_a_loader_is_read_a_bounded_way_ahead():
    produced, lead = [0], []

    def loader():
        for produced[0] in range(40):
            yield np.full(2, produced[0], "f")

    def spy(params, batch):
        jax.debug.callback(lambda n: lead.append(produced[0] - int(n)), batch[0])
        return params**2

    fit(spy, 1.0, ADAM, loader(), prefetch=2)
    assert len(lead) == 40
    assert max(lead) <= 3


def test_a_memory_map_is_read_in_pieces(tmp_path):
    sizes = []

    class Watched(np.memmap):
        def __getitem__(self, rows):
            sizes.append(np.size(rows))
            return super().__getitem__(rows)

        def take(self, rows, *args):
            sizes.append(np.size(rows))
            return super().take(rows, *args)

    np.ones((4096, 256), "f").tofile(tmp_path / "data")
    data = Watched(tmp_path / "data", "f", "r", shape=(4096, 256))
    result = fit(lambda p, x: ((p - x) ** 2).mean(), 0.0, optax.sgd(0.1), data, batch_size=32)
    assert result.params == pytest.approx(1)
    assert sum(sizes) == 4096
    assert max(sizes) <= 1024


@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_memory_map_gives_the_same_result_as_its_array(mode, tmp_path):
    np.save(tmp_path / "x.npy", X * (mode == "r"))
    mapped = np.load(tmp_path / "x.npy", mode)
    if mode == "c":
        mapped[:] = X  # Changes that exist in memory alone.
    results = [fit(loss, start(), ADAM, (x[1:], Y[1:]), 2, 2, accumulate=2) for x in (mapped, X)]
    assert_same(results[0].params, results[1].params, rtol=0, atol=0)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_nan_names_its_step_and_keeps_the_state_before_it(streamed, fault, either_step):
    x = X.copy()
    x[13] = np.nan if fault == "loss" else 0
    objective = lambda p, b: loss(p, b) + 1e-9 * jnp.sqrt(abs(b[0] @ p["w"])).sum()
    data, size = (
        ([(x[i : i + 4], Y[i : i + 4]) for i in range(0, 22, 4)], None) if streamed else ((x, Y), 4)
    )
    with pytest.raises(safetrain.NonFiniteLossError, match="step 4") as caught:
        fit(objective, start(), ADAM, data, 2, size, False)
    good = caught.value.last_good
    assert (caught.value.step, good.steps, type(good.params["w"])) == (4, 3, np.ndarray)
    assert_same(good.params, fit(objective, start(), ADAM, (X[:12], Y[:12]), 1, 4, False).params)
    assert good.opt_state[0].count == 3


def test_an_optimizer_may_skip_nan_gradients_itself():
    data = np.array([1, 0, 1], "f")
    tx = optax.apply_if_finite(optax.sgd(0.1), 3)
    assert fit(lambda p, x: jnp.sqrt(p * x).sum(), 1.0, tx, data, 1, 1).steps == 3


@pytest.mark.parametrize("epochs", [1, 2])
def test_an_update_that_overflows_is_never_returned(epochs):
    with pytest.raises(safetrain.NonFiniteLossError) as caught:
        fit(lambda p, x: (p * x).sum() * 1e30, 1.0, optax.sgd(1e30), np.ones(1, "f"), epochs)
    assert caught.value.last_good.params == 1


class OneShot:
    def __init__(self):
        self.batches = iter(batches(8))

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss_fn": lambda p, b: b[0] @ p["w"]}, r"scalar.*\(22, 4\)"),
        ({"loss_fn": lambda p, b: (loss(p, b), 1.0)}, "dict of metrics"),
        ({"model_state": {"n": 0.0}}, "new_state"),
        ({"data": (X, Y[1:])}, r"data\[1\] has 21"),
        ({"data": (X[:0], Y[:0])}, "data is empty"),
        ({"data": []}, "data is empty"),
        ({"validation_data": iter([])}, "validation_data is empty"),
        ({"data": iter(batches(8)), "epochs": 2}, "one-shot"),
        ({"data": OneShot(), "epochs": 2}, "one-shot"),
        ({"data": batches(8), "batch_size": 4}, "own batches"),
        ({"batch_size": 0}, "batch_size must"),
        ({"epochs": 1.5}, "epochs must"),
        ({"patience": 1}, "without validation_data"),
        ({"tx": optax.adam}, "tx is a function"),
        ({"tx": optax.sgd(lambda n: 1.0 if n else 0.5)}, "jnp.where"),
        ({"params": {}}, "without a floating-point array"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(safetrain.InvalidArgumentError, match=message):
        fit(**{"loss_fn": loss, "params": start(), "tx": ADAM, "data": DATA, **change})


@pytest.mark.parametrize("batch_size", [None, 4])
def test_the_step_is_guarded(batch_size):
    kept = []
    with pytest.raises(safetrain.TracerEscapeError, match=r"kept\[0\]"):
        fit(lambda p, b: kept.append(p["w"] * 2) or loss(p, b), start(), ADAM, DATA, 1, batch_size)


def test_train_step_is_fits_step():
    params, step = start(), safetrain.train_step(noisy_loss, ADAM)
    first = state = step.init(params, seed=3)
    for batch in batches(11):
        state, metrics = step(state, batch)
    assert_same(state.params, fit(noisy_loss, params, ADAM, batches(11), seed=3).params)
    assert (state.step, list(metrics)) == (2, ["loss"])
    with pytest.raises(ValueError, match="consumed"):
        step(first, batch)
    with no_compiles():
        again = safetrain.train_step(noisy_loss, optax.adam(0.05))
        again(again(again.init(params), batch)[0], batch)
