import json
import signal
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from safetrain import CheckpointError, fit
from tests.probes import assert_same, python
from tests.training import script
from tests.training.common import DATA, batches, noisy_loss, start


def assert_identical(a, b):
    assert (a.history, a.steps, a.best_epoch) == (b.history, b.steps, b.best_epoch)
    assert_same(a.params, b.params, rtol=0, atol=0)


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
    contents = lambda: {p: p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()}
    before = contents()
    for change, message in [
        ({"params": {**start(), "b": jnp.zeros(1)}}, r"another model.*params/b is float32\[4\]"),
        ({"batch_size": 8}, "batch_size is 4 instead of 8"),
        ({"epochs": 1}, "past that"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            script.run(checkpoint_dir=tmp_path, **change)
    assert contents() == before
    record = tmp_path / "2" / "record" / "metadata"
    record.write_text(json.dumps({**json.loads(record.read_text()), "format": 99}))
    with pytest.raises(CheckpointError, match="format is 99"):
        script.run(checkpoint_dir=tmp_path)


def test_a_stored_format_1_checkpoint_opens(tmp_path):
    with tarfile.open(Path(__file__).with_name("checkpoint_format_1.tar.gz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    resumed, unbroken = script.run(checkpoint_dir=tmp_path), script.run()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "3"]
    assert_same(
        jax.device_get((resumed.params, resumed.history)),
        (unbroken.params, unbroken.history),
        atol=1e-5,
    )
