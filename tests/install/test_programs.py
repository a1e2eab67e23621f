"""The benchmark's unchanged programs, each in a process with the flag and in one without."""

import json

import numpy as np
import pytest

from benchmarks.workloads.unchanged import PROGRAMS
from tests.probes import python

SCRIPT = """
import gc, json, sys
import jax, numpy as np
from benchmarks.workloads.unchanged import PROGRAMS
from tests.probes import compiles, live_bytes, live_programs

one_round, warm_up = PROGRAMS[sys.argv[1]](False), int(sys.argv[2])
def rounds(start, stop):
    results = [jax.tree.leaves(one_round(i)) for i in range(start, stop)]
    values = np.concatenate([np.ravel(x) for x in jax.tree.leaves(results)]).tolist()
    del results
    gc.collect()
    return values, np.array([live_programs(), live_bytes()])

first, before = rounds(0, warm_up)
with compiles() as names:
    later, after = rounds(warm_up, warm_up + 2)
print(json.dumps([first + later, len(names), *(after - before).tolist()]))
"""


@pytest.mark.full
@pytest.mark.parametrize("name", PROGRAMS)
def test_same_results_and_nothing_compiled_or_kept(name):
    args = "-c", SCRIPT, name, 6 if name.startswith("optax") else 2
    done = python("-m", "safetrain", "--strict", *args)
    ours, compiled, programs, nbytes = json.loads(done.stdout)
    theirs, upstream_compiled, *_ = json.loads(python(*args).stdout)
    assert "safetrain" not in done.stderr
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    assert upstream_compiled >= 2 and compiled == programs == 0
    # NumPyro itself keeps its last eight models, and Equinox the static arguments of every call.
    assert nbytes <= 64 * 1024
