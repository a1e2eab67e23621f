"""When a call returns a checkpoint, goes on from it, or refuses it."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from safetrain import CheckpointError, load_checkpoint
from safetrain._training import arrays
from tests.optional_nnx import nnx
from tests.probes import assert_same
from tests.training import script
from tests.training.common import (
    DATA,
    ONES,
    Crash,
    X,
    Y,
    assert_identical,
    batches,
    contents,
    distance,
    failing_at,
    loss,
    module_loss,
    network,
    plain,
    start,
)

CHANGES = {
    "data": {"data": (X, Y + (np.arange(22) == 20)[:, None].astype("f"))},
    "optimizer": {"tx": optax.sgd(0.2)},
    "loss function": {"loss_fn": lambda p, b: 2 * loss(p, b)},
}


def test_another_runs_checkpoint_is_refused_and_left_intact(tmp_path):
    script.run(epochs=2, checkpoint_dir=tmp_path)
    before = contents(tmp_path)
    for change, message in [
        ({"params": {**start(), "b": jnp.zeros(1)}}, r"another model.*params/b is float32\[4\]"),
        ({"batch_size": 8}, "batch_size is 4 instead of 8"),
        ({"epochs": 1}, "past that"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            script.run(checkpoint_dir=tmp_path, **change)
    assert contents(tmp_path) == before
    record = tmp_path / "2" / "record" / "metadata"
    record.write_text(json.dumps({**json.loads(record.read_text()), "format": 99}))
    with pytest.raises(CheckpointError, match="format is 99"):
        script.run(checkpoint_dir=tmp_path)


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_is_refused_when_finished_and_reported_when_not(what, tmp_path, caplog):
    first = plain(tmp_path)
    with pytest.raises(CheckpointError, match=f"finished run, which differs in the {what}"):
        plain(tmp_path, **CHANGES[what])
    assert not caplog.messages
    assert_identical(plain(tmp_path), first)
    assert "nothing is trained" in caplog.messages[-1]
    resumed = plain(tmp_path, 3, **CHANGES[what])
    assert f"{tmp_path / '2'}, after step 2. Changed since then: the {what}." in caplog.text
    assert_same(resumed.params, plain(None, 1, params=first.params, **CHANGES[what]).params)
    assert len(caplog.messages) == 2


def test_a_new_injected_rate_is_used(tmp_path):
    injected = optax.inject_hyperparams(optax.sgd)
    first = plain(tmp_path, tx=injected(0.1))
    assert_same(plain(tmp_path, 3, tx=injected(0.0)).params, first.params)


def test_a_stop_by_callback_is_remembered(tmp_path):
    def run(epochs, after=1):
        return plain(tmp_path, epochs, callback=lambda epoch, *_: epoch >= after).steps

    assert [run(9), run(9), run(20)] == [2, 2, 2]
    assert run(30, after=3) == 4


def scaled_in_validation(factor):
    return lambda params, batch, train: loss(params, batch) * (1 if train else factor)


def scaled_when_short(factor):
    return lambda params, batch: loss(params, batch) * (1 if len(batch[0]) == 4 else factor)


def with_gradient_times(factor):
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
    return lambda params, batch: scaled(loss(params, batch))


def capturing(value):
    table = jnp.zeros(100_000).at[77_777].set(value)
    inner = jax.jit(lambda x: (x * table).sum())
    return lambda params, batch: inner(loss(params, batch))


def with_one_element(value):
    return np.where(np.arange(3_000_000) == 2_345_679, value, 0).astype("f")


INJECTED = optax.inject_hyperparams(optax.sgd)
STOPPING = {"validation_data": DATA, "patience": 2}
# For each name that the error must have, the arguments of the call for a value.
VARIED = [
    ("starting weights", lambda x: {"params": {**start(), "b": jnp.full(4, 1.0 * x)}}),
    (
        "untrained arrays",
        lambda x: {
            "loss_fn": lambda p, b, state: (loss(p, b), state + 1),
            "model_state": jnp.int32(x),
        },
    ),
    ("data", lambda x: {"loss_fn": distance, "params": 0.0, "data": with_one_element(x)}),
    ("data", lambda x: {"data": [*batches(11), (X[:11], x * Y[:11])]}),
    ("validation data", lambda x: {"validation_data": (X, x * Y)}),
    ("loss in validation", lambda x: {"loss_fn": scaled_in_validation(x), "validation_data": DATA}),
    ("loss function", lambda x: {"loss_fn": scaled_when_short(x), "batch_size": 4}),
    ("loss function", lambda x: {"loss_fn": with_gradient_times(x)}),
    ("loss function", lambda x: {"loss_fn": capturing(x / 4)}),
    ("loss function", lambda x: {"loss_fn": lambda p, b: (loss(p, b), {f"m{x}": 1.0})}),
    ("loss function", lambda x: {"weight_fn": lambda b: x * len(b[0])}),
    ("optimizer", lambda x: {"tx": INJECTED(0.1), "opt_state": INJECTED(x / 10).init(start())}),
    ("min_delta", lambda x: {**STOPPING, "min_delta": x}),
]


@pytest.mark.parametrize(("what", "options"), VARIED, ids=[what for what, _ in VARIED])
def test_a_finished_run_is_returned_only_to_the_same_call(what, options, tmp_path):
    first = plain(tmp_path, 1, **options(1))
    before = contents(tmp_path)
    assert_identical(plain(tmp_path, 1, **options(1)), first)
    remedies = "load_checkpoint.*more epochs.*another directory"
    with pytest.raises(CheckpointError, match=f"differs in the {what}.*{remedies}"):
        plain(tmp_path, 1, **options(2))
    assert contents(tmp_path) == before


def test_a_module_is_known_by_its_weights_and_its_random_state(tmp_path):
    run = lambda model: plain(tmp_path, 1, loss_fn=module_loss, params=model)
    assert_identical(run(network()), run(network()))
    reseeded = network()
    nnx.reseed(reseeded, default=5)
    for other in (network(1), reseeded):
        with pytest.raises(CheckpointError, match="starting weights"):
            run(other)


class Opaque(list):
    """Not a plain list, so its passes may differ."""


def asks_the_host(params, batch):
    return loss(params, batch) * jax.pure_callback(lambda: np.float32(1), np.float32(0))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"data": Opaque(batches(11))}, "the data cannot be compared: it is a loader"),
        ({"validation_data": Opaque([DATA])}, "the validation data cannot be compared"),
        ({"loss_fn": asks_the_host}, "the loss function cannot be compared: it has a host"),
    ],
)
def test_what_cannot_be_compared_is_not_returned_but_goes_on(options, reason, tmp_path):
    first = plain(tmp_path, 1, **options)
    with pytest.raises(CheckpointError, match=reason):
        plain(tmp_path, 1, **options)
    assert_identical(load_checkpoint(tmp_path, start()), first)
    assert_identical(plain(tmp_path, 2, **options), plain(None, 2, **options))


def test_huge_data_that_the_run_does_not_read_whole_is_not_read_to_compare(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_ALWAYS_READ_BYTES", 100)
    plain(tmp_path, steps=1, batch_size=11)
    with pytest.raises(CheckpointError, match="reads only a part"):
        plain(tmp_path, steps=1, batch_size=11)


@pytest.mark.parametrize("epochs", [2, 3])
def test_another_pruning_mask_is_refused(epochs, tmp_path):
    def run(epochs, mask):
        masked = lambda p, b: loss({**p, "w": p["w"] * p["mask"]}, b)
        return plain(tmp_path, epochs, loss_fn=masked, params={**start(), "mask": mask})

    run(2, np.eye(4, dtype=bool))
    with pytest.raises(CheckpointError, match="other values of params/mask"):
        run(epochs, np.tri(4, dtype=bool))


def test_an_unfinished_run_is_not_taken_for_the_next_seeds(tmp_path):
    with pytest.raises(Crash):
        plain(tmp_path, 4, on_step=failing_at(3))
    with pytest.raises(CheckpointError, match="unfinished run, which differs in the starting"):
        plain(tmp_path, 4, params={**start(), "b": jnp.ones(4)})
    loaded = load_checkpoint(tmp_path, start())
    assert_identical(plain(tmp_path, 4, params=loaded.params), plain(None, 4))


def test_a_changed_optimizer_keeps_the_whole_state_whatever_its_names(tmp_path):
    def run(directory, epochs, rate, **options):
        tx = optax.inject_hyperparams(optax.adam)(rate)
        objective = lambda p, b: distance(p["hyperparams"], b)
        options = {"params": {"hyperparams": 0.0}, "keep_opt_state": True, **options}
        return plain(directory, epochs, loss_fn=objective, tx=tx, data=ONES, **options)

    first = run(tmp_path, 2, 0.1)
    first.opt_state.hyperparams["learning_rate"] = jnp.float32(0.3)
    by_hand = run(None, 2, 0.3, params=first.params, opt_state=first.opt_state)
    resumed = run(tmp_path, 4, 0.3)
    assert_same((resumed.params, resumed.opt_state), (by_hand.params, by_hand.opt_state))


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: Opaque([ONES, x])], ids=["array", "loader"]
)
def test_a_best_loss_is_forgotten_only_if_it_was_measured_on_other_data(form, tmp_path, caplog):
    def run(directory, epochs, target, validated):
        options = {"validation_data": form(validated * ONES), "patience": 9, "data": target * ONES}
        return plain(directory, epochs, loss_fn=distance, params=0.0, tx=optax.sgd(0.25), **options)

    run(tmp_path, 2, 1, 0.5)
    assert_identical(run(tmp_path, 3, 1, 0.5), run(None, 3, 1, 0.5))
    assert "is forgotten" not in caplog.text
    result = run(tmp_path, 5, 9, 20)
    assert (result.best_epoch, result.params) == (4, 9 - (9 - 0.875) / 4)
    assert "is forgotten" in caplog.text


def test_a_best_entry_stands_if_only_another_metric_depends_on_the_batching(tmp_path):
    rooted = lambda w, b: (distance(w, b), {"rmse": distance(w, b) ** 0.5})
    options = {"loss_fn": rooted, "params": 0.0, "data": ONES, "patience": 9}
    for epochs, rows in (2, [0, 0, -1, -1]), (3, [0, -1, 0, -1]):
        validation = Opaque(np.float32(rows).reshape(2, 2))
        result = plain(tmp_path, epochs, validation_data=validation, **options)
    assert result.best_epoch == 0


def test_a_metric_that_is_added_within_an_epoch_is_a_mean_of_its_own_steps(tmp_path):
    def run(metrics, **options):
        return plain(
            tmp_path, 1, loss_fn=lambda p, b: (loss(p, b), metrics), batch_size=4, **options
        )

    with pytest.raises(Crash):
        run({"old": 1.0, "wider": 1.0}, checkpoint_every=2, on_step=failing_at(3))
    history = run({"new": 2.0, "wider": jnp.array([3.0, 4.0])}).history
    assert (history["new"], history["wider"][0].tolist(), "old" in history) == ([2], [3, 4], False)


def test_a_callback_that_raised_is_asked_again(tmp_path):
    with pytest.raises(Crash):
        plain(tmp_path, 9, callback=lambda index, metrics, _: failing_at(1)(index, metrics))
    assert plain(tmp_path, 9, callback=lambda index, *_: index == 1).steps == 2
