"""Stored checkpoints keep opening, in `fit`, `load_checkpoint` and plain Orbax."""

import json
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from safetrain import CheckpointError, fit, load_checkpoint
from tests.optional_nnx import nnx
from tests.probes import assert_same, python
from tests.training import script, stored
from tests.training.common import (
    DATA,
    assert_identical,
    contents,
    module_loss,
    network,
    plain,
    start,
)


def unpack(name, directory):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(directory)


def assert_close(a, b):
    parts = [jax.tree.leaves((x.params, x.model_state, x.history, x.best_epoch)) for x in (a, b)]
    assert_same(*parts, atol=1e-5)


def test_the_first_format_1_checkpoint_resumes(tmp_path):
    unpack("checkpoint_format_1", tmp_path)
    assert_close(script.run(checkpoint_dir=tmp_path), script.run())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "3"]


@pytest.mark.parametrize("name", stored.calls())
@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_checkpoints_load_and_resume(version, name, tmp_path):
    unpack(f"stored_format_{version}", tmp_path)
    directory, call = tmp_path / name, stored.calls()[name]
    before = contents(directory)
    loaded = load_checkpoint(directory, call["params"], model_state=call.get("model_state"))
    if version < 3:
        with pytest.raises(CheckpointError, match=f"format {version} records too little"):
            stored.run(name, 2, checkpoint_dir=directory)
    elif stored.traces_as_when_stored():
        assert_identical(stored.run(name, 2, checkpoint_dir=directory), loaded)
    bare = load_checkpoint(directory)
    assert len(jax.tree.leaves(bare.params)) == len(jax.tree.leaves(loaded.params))
    assert contents(directory) == before
    resumed = stored.run(name, 4, checkpoint_dir=directory)
    if (version, name) == (1, "module in a dict"):  # That release trained its statistics.
        assert resumed.history["loss"][:2] == loaded.history["loss"]
        assert resumed.history["loss"][3] < loaded.history["loss"][1]
    else:
        assert_close(loaded, stored.run(name, 2))
        assert_close(resumed, stored.run(name, 4))


def test_plain_orbax_reads_the_leaves_by_name(tmp_path):
    result = script.run(checkpoint_dir=tmp_path, keep_opt_state=True)
    tree = ocp.PyTreeCheckpointer().restore(tmp_path / "3" / "arrays")
    assert_same(tree["params"], result.params, rtol=0, atol=0)
    assert_same(tree["opt_state"]["0"]["nu"], result.opt_state[0].nu, rtol=0, atol=0)
    assert tree["step"] == result.steps


def test_any_key_can_name_a_leaf(tmp_path):
    keys = ["", ".", "..", "a.b", "a/b", "é ü", "0", "a~", "_METADATA"]
    params = {key: jnp.full(2, i + 1.0) for i, key in enumerate(keys)}
    params["a"] = {"b": jnp.ones(3)}, {1: jnp.ones(()), 2: jnp.ones((0, 2))}
    params["c"], params["c.d"] = {"d": jnp.ones(4)}, jnp.ones(5)
    objective = lambda p, b: optax.tree.norm(p, squared=True)
    run = lambda *args, **options: fit(objective, params, optax.adam(0.1), DATA, *args, **options)
    assert_identical(run(1, checkpoint_dir=tmp_path), load_checkpoint(tmp_path, params))
    assert_identical(run(2, checkpoint_dir=tmp_path), run(2))


@pytest.mark.full
def test_another_process_loads_without_the_model_or_data(tmp_path):
    result = script.run(checkpoint_dir=tmp_path)
    code = f"import safetrain as s; print(s.load_checkpoint('{tmp_path}').params['b'].tolist())"
    done = python("-c", code)
    assert (done.stdout.strip(), "read only" in done.stderr) == (
        str(result.params["b"].tolist()),
        False,
    )


def test_frozen_weights_are_saved_once_and_loaded_into_an_abstract_model(tmp_path):
    def run(epochs, model, **options):
        return fit(module_loss, model, optax.adam(0.1), DATA, epochs, wrt=nnx.LoRAParam, **options)

    model = network()
    run(1, model, checkpoint_dir=tmp_path)
    frozen = contents(tmp_path / "frozen-weights")
    result = run(3, model, checkpoint_dir=tmp_path)
    assert_identical(result, run(3, model))
    assert contents(tmp_path / "frozen-weights") == frozen
    saved = ocp.PyTreeCheckpointer().restore(tmp_path / "3" / "arrays")["params"]
    assert list(saved["layers"]["2"]) == ["lora"]
    for form in (nnx.eval_shape(network), network(1), model):
        assert_identical(load_checkpoint(tmp_path, form), result)
    with pytest.raises(CheckpointError, match=r"other values of .*, which is frozen"):
        run(4, network(1), checkpoint_dir=tmp_path)


def test_a_loaded_optimizer_state_goes_on(tmp_path):
    tx, objective = optax.adam(0.1), stored.loss
    fit(objective, start(), tx, DATA, 2, checkpoint_dir=tmp_path)
    loaded = load_checkpoint(tmp_path, keep_opt_state=True)
    assert type(loaded.params["w"]) is np.ndarray
    later = fit(objective, loaded.params, tx, DATA, 2, opt_state=loaded.opt_state)
    assert_same(later.params, fit(objective, start(), tx, DATA, 4).params)


def test_the_form_gives_the_shardings_and_must_fit(tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint"):
        load_checkpoint(tmp_path)
    script.run(checkpoint_dir=tmp_path)
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
    assert load_checkpoint(tmp_path, jax.device_put(start(), split)).params["w"].sharding == split
    with pytest.raises(CheckpointError, match=r"another model.*params/b"):
        load_checkpoint(tmp_path, {**start(), "b": jnp.ones(5)})


def test_the_digest_of_frozen_arrays_is_the_released_one(tmp_path):
    plain(tmp_path, 1, wrt={"w": True, "b": False})
    digests = json.loads((tmp_path / "1/record/metadata").read_text())["digests"]
    released = "b41674b85b120d1b32dc6624b6e51d592768bc3cf24ea2a62867f3b4b076e953"
    assert digests["untrained arrays"] == released
