"""Saving, and reading back what was saved."""

import signal
import threading
import tracemalloc

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from safetrain import CheckpointError, fit, load_checkpoint
from safetrain._training.checkpoints import format_2
from tests.optional_nnx import nnx
from tests.probes import assert_same, gc_off, python
from tests.training import script
from tests.training.common import (
    DATA,
    assert_identical,
    contents,
    loss,
    plain,
    start,
)


@pytest.mark.full
def test_a_run_killed_during_a_save_resumes_to_the_same_result(tmp_path):
    done = python(script.__file__, tmp_path, "kill", check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr
    resumed = script.run(checkpoint_dir=tmp_path, checkpoint_every=2)
    assert_identical(resumed, script.run(checkpoint_dir=tmp_path / "unbroken", checkpoint_every=2))
    assert_same(resumed.params, script.run().params, rtol=0, atol=0)


def test_keys_and_narrow_floats_come_back(tmp_path):
    def run(epochs, **options):
        rngs = nnx.Rngs(0)
        linear = nnx.Linear(4, 4, param_dtype=jnp.bfloat16, rngs=rngs)
        model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), linear)
        result = fit(lambda m, b: m(b[0]).var(), model, optax.adam(0.1), DATA, epochs, **options)
        return nnx.state(result.params)

    run(1, checkpoint_dir=tmp_path)
    assert_same(run(3, checkpoint_dir=tmp_path), run(3), rtol=0, atol=0)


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
