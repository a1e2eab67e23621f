"""Runs by steps, streams, and how steps are grouped into dispatches."""

import functools
import itertools

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import safetrain
from safetrain import InvalidArgumentError, fit
from safetrain._jax.jaxprs import all_equations
from safetrain._training import arrays, engine, programs
from tests.probes import assert_same, no_compiles
from tests.training.common import DATA, X, Y, assert_identical, batches, loss, noisy_loss, start

ADAM = optax.adam(0.05)


def endless():
    return itertools.cycle(batches(11))


@pytest.mark.parametrize("kind", ["arrays", "list", "stream"])
def test_steps_with_evaluation_and_a_log_equal_a_hand_loop(kind, either_step):
    data = {"arrays": DATA, "list": batches(8), "stream": itertools.cycle(batches(8))}[kind]
    log, size = [], 8 if kind == "arrays" else None
    options = {"steps": 10, "eval_every": 4, "on_step": lambda *args: log.append(args)}
    result = fit(
        loss, start(), ADAM, data, batch_size=size, shuffle=False, validation_data=DATA, **options
    )

    params, state, values, validation = start(), ADAM.init(start()), [], []
    for batch in (batches(8) * 4)[:10]:
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = ADAM.update(grads, state)
        params = optax.apply_updates(params, updates)
        values.append(float(value)), validation.append(float(loss(params, DATA)))
    assert_same(result.params, params, atol=1e-5)
    assert [step for step, _ in log] == list(range(1, 11))
    assert [metrics["loss"] for _, metrics in log] == pytest.approx(values, rel=1e-4)
    rows = [8, 8, 6] * 4
    means = [np.average(values[a:b], weights=rows[a:b]) for a, b in ((0, 4), (4, 8), (8, 10))]
    assert result.history["loss"] == pytest.approx(means, rel=1e-4)
    assert result.history["val_loss"] == pytest.approx([validation[i] for i in (3, 7, 9)], rel=1e-4)


def test_a_stream_loses_no_batch_and_the_log_runs_behind():
    counter, read, lead = itertools.count(), [0], []

    def stream():
        for read[0] in counter:
            yield np.ones(2, "f")

    log = lambda step, _: lead.append(read[0] + 1 - step)
    fit(lambda w, b: (w * b).sum(), 0.0, ADAM, stream(), steps=6, on_step=log)
    assert (next(counter), lead) == (6, [2, 2, 2, 2, 1, 0])


def test_a_stream_that_ends_early_warns():
    with pytest.warns(UserWarning, match="after 2 of 5 steps"):
        assert fit(loss, start(), ADAM, iter(batches(11)), steps=5).steps == 2


@pytest.mark.full
def test_a_run_that_ended_between_entries_goes_on_as_if_it_had_not(tmp_path):
    options = {"batch_size": 8, "eval_every": 4, "validation_data": DATA, "patience": 9}
    run = functools.partial(fit, noisy_loss, start(), ADAM, DATA, **options)
    assert len(run(steps=6, checkpoint_dir=tmp_path).history["loss"]) == 2
    assert_identical(run(steps=9, checkpoint_dir=tmp_path), run(steps=9))


@pytest.mark.parametrize("as_iterator", [False, True])
def test_grain_resumes_from_its_position(as_iterator, tmp_path):
    read = []

    def run(steps, **options):
        rows = grain.MapDataset.range(22).shuffle(0).repeat()
        rows = rows.map(lambda i: read.append(i) or (X[i], Y[i])).batch(2)
        data = rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        return fit(loss, start(), ADAM, iter(data) if as_iterator else data, steps=steps, **options)

    run(30, checkpoint_dir=tmp_path)
    read.clear()
    resumed = run(33, checkpoint_dir=tmp_path)
    assert len(read) == 2 * (1 + 3)  # The first batch tells which data it is.
    assert_identical(resumed, run(33))


def test_a_plain_stream_resumes_by_skipping(tmp_path):
    run = lambda steps, **options: fit(loss, start(), ADAM, endless(), steps=steps, **options)
    run(3, checkpoint_dir=tmp_path)
    assert_identical(run(6, checkpoint_dir=tmp_path), run(6))


@pytest.mark.full
@pytest.mark.parametrize("table_bytes", [0, 1 << 21], ids=["host gathers", "device gathers"])
@pytest.mark.parametrize(("size", "accumulate"), [(2, 1), (5, 1), (3, 2), (21, 1)])
def test_many_epochs_in_a_dispatch_equal_one_step_in_each(
    size, accumulate, table_bytes, monkeypatch
):
    monkeypatch.setattr(arrays, "_TABLE_BYTES", table_bytes)

    class Shuffled:
        epochs = itertools.count()

        def __iter__(self):
            order = np.random.default_rng((0, next(self.epochs))).permutation(22)
            return ((X[rows], Y[rows]) for rows in np.split(order, range(size, 22, size)))

    run = functools.partial(fit, noisy_loss, start(), optax.sgd(0.01), accumulate=accumulate)
    grouped, single = run(DATA, 140, size), run(Shuffled(), 140)
    assert_same((grouped.params, grouped.history), (single.params, single.history), atol=1e-4)


def test_a_nan_in_a_later_epochs_short_batch_names_its_step(either_step):
    objective = lambda p, b, state: (loss(p, b) / (state != 8), state + 1)
    with pytest.raises(safetrain.NonFiniteLossError) as caught:
        fit(objective, start(), ADAM, DATA, 9, 8, model_state=0)
    assert caught.value.step == 9
    assert_same(
        caught.value.last_good.params, fit(loss, start(), ADAM, DATA, batch_size=8, steps=8).params
    )


@pytest.mark.parametrize("prints", [False, True])
@pytest.mark.parametrize("bad", [0, 1, 255, 256, 299])
def test_a_nan_anywhere_in_a_dispatch_keeps_the_state_before_it(bad, prints):
    seen, logged, data = [], [], np.ones(300, "f")
    data[bad] = np.nan

    def objective(w, batch):
        if prints:
            jax.debug.callback(seen.append, w)
        return w * batch.sum()

    with pytest.raises(safetrain.NonFiniteLossError) as caught:
        fit(
            objective, 0.0, optax.sgd(1.0), data, 3, 1, False, on_step=lambda i, _: logged.append(i)
        )
    jax.effects_barrier()
    assert (caught.value.step, caught.value.last_good.params) == (bad + 1, -bad)
    assert (logged, len(seen)) == (list(range(1, bad + 1)), prints * (bad + 1))


def test_data_that_a_callback_changes_is_read_again():
    data = np.ones(4, "f")
    objective = lambda w, b: b.mean() + 0 * w
    result = fit(objective, 0.0, ADAM, data, 3, 2, callback=lambda *_: np.add(data, 1, data).size)
    assert result.history["loss"] == [1, 2, 3]


def test_the_length_of_small_data_does_not_decide_the_program():
    fit(loss, start(), ADAM, (X[:8], Y[:8]), 2, 4)
    with no_compiles():
        fit(loss, start(), ADAM, (X[:20], Y[:20]), 3, 4)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_loss_is_traced_once_for_each_batch_shape(accumulate, either_step, tmp_path):
    for name in "ab":
        shapes = []
        objective = lambda p, b, shapes=shapes: shapes.append(len(b[0])) or loss(p, b)
        fit(
            objective,
            start(),
            ADAM,
            DATA,
            2,
            4,
            accumulate=accumulate,
            checkpoint_dir=tmp_path / name,
        )
        assert sorted(shapes) == [2, 4]


@pytest.mark.parametrize("stalls", [False, True])
def test_a_gpus_program_has_no_condition_for_the_host_to_wait_for(stalls, monkeypatch):
    names, train = set(), programs.train

    @functools.wraps(train)
    def watched(*args):
        jaxpr = jax.make_jaxpr(functools.partial(train, *args[:3]))(*args[3:])
        names.update(eqn.primitive.name for eqn in all_equations(jaxpr))
        return train(*args)

    monkeypatch.setattr(engine, "_control_flow_stalls", lambda array: stalls)
    monkeypatch.setattr(programs, "train", watched)
    fit(loss, start(), ADAM, DATA, 2, 4)
    assert names & {"cond", "while", "scan"} == ({"scan"} if stalls else {"while"})


def test_a_list_is_refused_only_where_it_is_ambiguous():
    for name in ("data", "validation_data"):
        with pytest.raises(InvalidArgumentError, match=f"^{name} is a list of 2 arrays.*tuple"):
            fit(loss, start(), ADAM, **{"data": DATA, name: [X, Y]})
    assert_identical(*(fit(loss, start(), ADAM, data, 1, 8) for data in ([X, Y], DATA)))
    assert fit(lambda w, x: jnp.mean((w * x) ** 2), 1.0, ADAM, [X, Y]).steps == 2


def test_a_loaders_exception_leaves_the_callers_generator_running():
    def shards():
        try:
            raise OSError
        except OSError as error:
            yield error
        yield "next"

    def loader():
        yield DATA
        raise next(source)

    source = shards()
    with pytest.raises(OSError):
        fit(loss, start(), ADAM, loader())
    assert next(source) == "next"
