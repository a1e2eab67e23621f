import json
import signal
import threading
import tracemalloc

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from orbax.checkpoint._src.path import atomicity, atomicity_defaults

from safetrain import CheckpointError, fit, load_checkpoint
from safetrain._training.checkpoints import format_2
from tests.optional_nnx import nnx
from tests.probes import assert_same, gc_off, python
from tests.training import script
from tests.training.common import (
    DATA,
    X,
    Y,
    assert_identical,
    batches,
    contents,
    loss,
    noisy_loss,
    start,
)


@pytest.mark.full
def test_a_run_killed_during_a_save_resumes_to_the_same_result(tmp_path):
    done = python(script.__file__, tmp_path, "kill", check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr
    resumed = script.run(checkpoint_dir=tmp_path, checkpoint_every=2)
    assert_identical(resumed, script.run(checkpoint_dir=tmp_path / "unbroken", checkpoint_every=2))
    assert_same(resumed.params, script.run().params, rtol=0, atol=0)


def test_a_loader_resumes_inside_an_epoch(tmp_path):
    class Flaky:
        budget = 10

        def __iter__(self):
            for batch in batches(4):
                self.budget -= 1
                if not self.budget:
                    raise KeyboardInterrupt
                yield batch

    run = lambda data, **options: fit(noisy_loss, start(), optax.adam(0.1), data, 2, **options)
    flaky = Flaky()
    with pytest.raises(KeyboardInterrupt):
        run(flaky, checkpoint_dir=tmp_path, checkpoint_every=2)
    assert_identical(run(flaky, checkpoint_dir=tmp_path), run(batches(4)))
    assert flaky.budget == -6  # One pass over the second epoch, and none over the first.


def test_keys_and_narrow_floats_come_back(tmp_path):
    def run(epochs, **options):
        rngs = nnx.Rngs(0)
        linear = nnx.Linear(4, 4, param_dtype=jnp.bfloat16, rngs=rngs)
        model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), linear)
        result = fit(lambda m, b: m(b[0]).var(), model, optax.adam(0.1), DATA, epochs, **options)
        return nnx.state(result.params)

    run(1, checkpoint_dir=tmp_path)
    assert_same(run(3, checkpoint_dir=tmp_path), run(3), rtol=0, atol=0)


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


def plain(directory, epochs=2, **options):
    call = {"loss_fn": loss, "params": start(), "tx": optax.sgd(0.1), "data": DATA, **options}
    return fit(**call, epochs=epochs, checkpoint_dir=directory)


CHANGES = {
    "data": {"data": (X, Y + (np.arange(22) == 20)[:, None].astype("f"))},
    "optimizer": {"tx": optax.sgd(0.2)},
    "loss function": {"loss_fn": lambda p, b: 2 * loss(p, b)},
}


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


def test_a_finished_run_is_told_from_one_that_differs_in_less_obvious_ways(tmp_path):
    class Loader(list):
        """Not a plain list, so it is not read whole."""

    injected = optax.inject_hyperparams(optax.sgd)
    states = [injected(rate).init(start()) for rate in (0.1, 0.2)]
    stopping = {"validation_data": DATA, "patience": 2}
    for what, (first, second) in {
        "data": [{"data": Loader(batches(4)[:count])} for count in (2, 3)],
        "optimizer": [{"tx": injected(0.1), "opt_state": state} for state in states],
        "min_delta": [{**stopping, "min_delta": delta} for delta in (0.0, 10.0)],
    }.items():
        assert_identical(plain(tmp_path / what, **first), plain(tmp_path / what, **first))
        with pytest.raises(CheckpointError, match=f"differs in the {what}"):
            plain(tmp_path / what, **second)


def test_damaged_frozen_weights_are_written_again(tmp_path, caplog):
    wrt = {name: name != "w" for name in start()}
    plain(tmp_path, wrt=wrt)
    for file in tmp_path.glob("frozen-weights/arrays/**/d/*"):
        file.write_bytes(b"cut")
    with pytest.raises(CheckpointError, match="frozen-weights is missing or damaged"):
        load_checkpoint(tmp_path)
    result = plain(tmp_path, 3, wrt=wrt)
    assert "written again" in caplog.text
    assert_same(load_checkpoint(tmp_path, None).params["w"], result.params["w"])


def test_the_users_files_in_numbered_folders_stay(tmp_path):
    (tmp_path / "2024" / "arrays").mkdir(parents=True)
    plain(tmp_path)
    (tmp_path / "2" / "notes.txt").write_text("good")
    assert plain(tmp_path, 5).steps == load_checkpoint(tmp_path).steps == 5
    assert sorted(x.name for x in tmp_path.iterdir()) == ["2", "2024", "4", "5"]
    assert [x.name for x in (tmp_path / "2").iterdir()] == ["notes.txt"]


def test_a_new_injected_rate_is_used(tmp_path):
    injected = optax.inject_hyperparams(optax.sgd)
    first = plain(tmp_path, tx=injected(0.1))
    assert_same(plain(tmp_path, 3, tx=injected(0.0)).params, first.params)


def test_a_stop_by_callback_is_remembered(tmp_path):
    def run(epochs, after=1):
        return plain(tmp_path, epochs, callback=lambda epoch, *_: epoch >= after).steps

    assert [run(9), run(9), run(20)] == [2, 2, 2]
    assert run(30, after=3) == 4


@pytest.mark.parametrize("as_on_a_bucket", [False, True])
def test_only_our_own_folders_are_touched(as_on_a_bucket, tmp_path, monkeypatch):
    if as_on_a_bucket:
        rule = lambda *args, **kwargs: atomicity.CommitFileTemporaryPath
        monkeypatch.setattr(atomicity_defaults, "get_default_temporary_path_class", rule)
    for name in ("tensorboard", "2", "2024", "a.orbax-checkpoint-tmp"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "events").write_text(name)
    mine = contents(tmp_path)
    plain(tmp_path, 1)
    assert_identical(plain(tmp_path, 4), plain(None, 4))
    assert mine.items() <= contents(tmp_path).items()
    assert len(list(tmp_path.iterdir())) == 4 + 2


def test_an_unusable_directory_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    steps = []
    with pytest.raises(CheckpointError, match="Cannot keep checkpoints in checkpoint_dir"):
        plain(tmp_path / "file" / "run", on_step=lambda *args: steps.append(args))
    assert not steps


def test_no_damaged_file_gives_other_weights(tmp_path, caplog):
    results = [
        fit(loss, start(), optax.adam(0.1), DATA, n, checkpoint_dir=tmp_path) for n in (1, 2)
    ]
    fell_back = 0
    for path, whole in contents(tmp_path / "2").items():
        middle = len(whole) // 2
        flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
        for damaged in (flipped, whole[:middle]):
            path.write_bytes(damaged)
            caplog.clear()
            loaded = load_checkpoint(tmp_path, start(), keep_opt_state=True)
            assert_identical(loaded, results[loaded.steps - 1])
            assert ("checkpoint 2 is damaged" in caplog.text) == (loaded.steps == 1)
            fell_back += loaded.steps == 1
        path.write_bytes(whole)
    assert fell_back >= 4


def test_a_flipped_bit_in_an_array_resumes_from_the_older_checkpoint(tmp_path):
    params = {**start(), "noise": np.random.default_rng(0).normal(size=5000).astype("f")}

    def damage(number):
        path, whole = max(contents(tmp_path / number).items(), key=lambda item: len(item[1]))
        at = whole.index(params["noise"][2000:2004].tobytes())
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])

    unbroken = plain(tmp_path, params=params)
    damage("2")
    assert_identical(plain(tmp_path, params=params), unbroken)
    damage("3"), damage("1")
    with pytest.raises(CheckpointError, match="params/noise does not match its checksum"):
        plain(tmp_path, params=params)


def test_training_goes_on_during_a_save(tmp_path, monkeypatch):
    second_step, write, overlapped = threading.Event(), format_2.write, []

    def slow_write(*args):
        overlapped.append(second_step.wait(60))
        write(*args)

    monkeypatch.setattr(format_2, "write", slow_write)
    plain(tmp_path, on_step=lambda step, _: step == 2 and second_step.set())
    assert overlapped == [True, True]


def test_a_save_holds_one_host_copy_and_frees_it(tmp_path):
    size, run = 8 << 20, lambda name: plain(tmp_path / name, 3, params=params)
    params = {**start(), "large": jnp.ones(size // 4)}
    run("warm")
    with gc_off():
        tracemalloc.start()
        try:
            run("measured")
            left, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert left < size / 2 < size < peak < size * 1.6
