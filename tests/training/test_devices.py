import json
import socket

import jax
import numpy as np
import pytest

from tests.probes import assert_same, no_compiles, python
from tests.training import script
from tests.training.common import start


@pytest.mark.full
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_four_devices_agree_with_one_and_keep_shardings(kind):
    mesh = jax.make_mesh((2, 2), ("model", "data"), (kind, kind), devices=jax.devices("cpu"))
    split = jax.NamedSharding(mesh, jax.P(None, "model"))
    params = {**start(), "w": jax.device_put(start()["w"], split)}
    for options in ({}, {"batch_axis": ("model", "data"), "accumulate": 2}):
        result = script.run(params, mesh=mesh, **options)
        with no_compiles():
            script.run(params, mesh=mesh, **options)
        alone = script.run(accumulate=options.get("accumulate", 1))
        assert_same((result.params, result.history), (alone.params, alone.history), atol=1e-5)
        assert result.params["w"].sharding == split
    with pytest.raises(ValueError, match="cannot be split over 2"):
        script.run(mesh=mesh, batch_size=3)


def test_batches_are_split():
    from safetrain._training.placement import Placement

    placement = Placement({}, jax.sharding.Mesh(jax.devices("cpu"), "x"))
    assert placement.batches(np.ones((1, 1, 8, 3))).addressable_data(0).shape == (1, 1, 2, 3)


@pytest.mark.full
def test_parameters_pinned_to_a_device_stay_there():
    device = jax.devices("cpu")[3]
    assert script.run(jax.device_put(start(), device)).params["w"].devices() == {device}


@pytest.mark.full
def test_two_processes_agree_with_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    local = {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    processes = [
        python(script.__file__, tmp_path, port, rank, start=True, **local) for rank in (0, 1)
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    alone = script.run()
    for output in outputs:
        assert "RESULT" in output, output
        weights, history = json.loads(output.split("RESULT")[1].splitlines()[0])
        assert_same((np.float32(weights), history), (alone.params["w"], alone.history), atol=1e-5)
