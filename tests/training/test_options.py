"""What `patience` watches, the short last batch, and the extras that functions ask for by name."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from safetrain import CheckpointError, InvalidArgumentError, fit, train_step
from tests.probes import assert_same, compiles, no_compiles
from tests.training.common import (
    DATA,
    ONES,
    X,
    Y,
    assert_identical,
    batches,
    distance,
    loss,
    plain,
    start,
)


def peaked(w, batch):
    """With `HALVING`, w is 1/2, 3/4, 7/8 and so on. The loss falls, but `acc` peaks at 3/4."""
    return distance(w, batch), {"acc": -abs(w - 0.75), "pair": jnp.ones(2)}


HALVING = {"loss_fn": peaked, "params": 0.0, "tx": optax.sgd(0.25), "data": ONES}
BY_ACCURACY = {**HALVING, "validation_data": ONES, "monitor": "val_acc", "mode": "max"}


def test_patience_keeps_the_best_value_of_the_monitored_metric(tmp_path):
    result = plain(None, 20, **BY_ACCURACY, patience=2)
    assert (result.params, result.best_epoch, result.steps) == (0.75, 1, 4)
    assert plain(None, 20, **BY_ACCURACY, patience=2, min_delta=0.3).params == 0.5
    assert plain(None, 20, **BY_ACCURACY | {"mode": "min"}, patience=2).params == 0.5
    assert plain(None, 20, **HALVING, monitor="acc", mode="max", patience=2).best_epoch == 2
    plain(tmp_path, 3, **BY_ACCURACY, patience=2)
    with pytest.raises(CheckpointError, match="mode is"):
        plain(tmp_path, 20, **BY_ACCURACY | {"mode": "min"}, patience=2)
    resumed = plain(tmp_path, 20, **BY_ACCURACY, patience=2)
    assert (resumed.params, resumed.best_epoch, resumed.steps) == (0.75, 1, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "val_accuracy"}, r"no number of that name.*'val_acc'"),
        ({"monitor": "val_pair"}, "no number of that name"),
        ({"validation_data": None}, "no number of that name"),
        ({"mode": None}, "mode='max' if a higher val_acc is better"),
        ({"patience": None}, "without patience"),
        ({"drop_last": True, "batch_size": 9}, "drop_last leaves nothing"),
        ({"drop_last": True, "data": [(ONES,)]}, "makes its own batches"),
    ],
)
def test_a_bad_option_is_refused_before_the_first_step(options, message):
    steps = []
    with pytest.raises(InvalidArgumentError, match=message):
        plain(None, **BY_ACCURACY | {"patience": 2} | options, on_step=lambda *x: steps.append(x))
    assert not steps


@pytest.mark.parametrize("accumulate", [1, 2])
def test_drop_last_leaves_out_the_end_of_each_epochs_order(accumulate):
    class Loader:
        epoch = -1

        def __iter__(self):
            self.epoch += 1
            order = np.random.default_rng((0, self.epoch)).permutation(22)
            return ((X[rows], Y[rows]) for rows in order[:20].reshape(5, 4))

    options = {"accumulate": accumulate, "validation_data": DATA, "batch_size": 4}
    dropped, by_hand = plain(None, drop_last=True, **options), plain(None, data=Loader(), **options)
    assert_same((dropped.params, dropped.history), (by_hand.params, by_hand.history))
    np.testing.assert_allclose(dropped.history["val_loss"][-1], loss(dropped.params, DATA), 1e-5)


def test_drop_last_compiles_nothing_for_another_size():
    run = lambda rows, drop: plain(None, data=(X[:rows], Y[:rows]), batch_size=5, drop_last=drop)
    run(22, True)
    with no_compiles():
        run(18, True), run(11, True), run(15, True)
    with compiles() as names:
        run(18, False)
    assert names


def test_a_callback_is_given_the_states_that_it_names():
    seen = []
    counting = lambda p, b, state: (loss(p, b), {"calls": state["calls"] + 1})
    options = {"loss_fn": counting, "model_state": {"calls": 0}, "tx": optax.adam(0.1)}

    def callback(index, metrics, params, opt_state, *, model_state):
        seen.append((params, model_state, opt_state))

    plain(None, 3, **options, callback=callback)
    second = plain(None, 2, **options, keep_opt_state=True)
    assert_same(seen[1], (second.params, second.model_state, second.opt_state))
    assert [state["calls"] for _, state, _ in seen] == [1, 2, 3]


def test_the_loss_is_given_the_steps_taken_so_far(tmp_path, either_step):
    counted, logged = lambda p, b, step: (loss(p, b), {"step": step}), []
    options = {"loss_fn": counted, "batch_size": 6, "accumulate": 2, "validation_data": DATA}
    for epochs in (1, 2):
        result = plain(tmp_path, epochs, **options, on_step=lambda _, x: logged.append(x["step"]))
    assert (logged, result.history["val_step"]) == ([0, 1, 2, 3], [2, 4])


def test_train_step_gives_the_step_too_but_a_default_keeps_its_value():
    step = train_step(lambda p, b, step: (loss(p, b), {"step": step}), optax.sgd(0.1))
    state, _ = step(step.init(start()), DATA)
    assert step(state, DATA)[1]["step"] == 1
    assert_identical(plain(None, loss_fn=lambda p, b, step=1: step * loss(p, b)), plain(None))


LABELS = np.arange(22) % 3


def confusion(w, labels):
    """With batches of 3, the shapes alone do not tell `matrix` and `share` from `each`."""
    hot = jax.nn.one_hot(labels, 3)
    metrics = {"matrix": hot.T @ hot / len(hot), "share": hot.mean(0), "each": hot * 3}
    return distance(w, labels), metrics


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_metric_that_is_an_array_stays_one_unless_it_is_for_each_example(accumulate, tmp_path):
    options = {"batch_size": 3, "accumulate": accumulate, "validation_data": LABELS}
    call, logged = (confusion, 0.0, optax.sgd(0.1), LABELS), {}
    for epochs in (1, 2):
        result = fit(*call, epochs, **options, checkpoint_dir=tmp_path, on_step=logged.__setitem__)
    share = np.array([8, 7, 7]) / 22
    for name, value in {"matrix": np.diag(share), "share": share, "each": 1.0}.items():
        for values in (result.history[name], result.history[f"val_{name}"]):
            assert list(map(np.shape, values)) == [np.shape(value)] * 2
            np.testing.assert_allclose(values, [value] * 2, rtol=1e-6)
    assert logged[1]["matrix"].shape == (3, 3)


def test_train_step_returns_a_matrix_too():
    step = train_step(confusion, optax.sgd(0.1))
    _, metrics = step(step.init(0.0), LABELS[:3])
    assert (metrics["matrix"].shape, metrics["each"].shape) == ((3, 3), ())


def test_another_models_state_in_the_batch_is_not_taken_for_examples():
    step = train_step(lambda w, batch: confusion(w + batch[0].params, batch[1]), optax.sgd(0.1))
    other = step.init(jnp.zeros((3, 1)))
    _, metrics = step(step.init(jnp.zeros((3, 1))), (other, LABELS[:3]))
    assert (metrics["share"].shape, metrics["each"].shape) == ((3,), ())


@pytest.mark.parametrize(
    "sets",
    [{"a": DATA, "b": DATA}, {"a": DATA, "b": (X[:5], Y[:5])}, {"a": batches(4), "b": batches(4)}],
)
def test_two_validation_sets_are_named_as_the_cause(sets):
    with pytest.raises(InvalidArgumentError, match=r"keys \['a', 'b'\].*one validation set"):
        plain(None, validation_data=sets)
