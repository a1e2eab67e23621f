"""What the changed import costs, in a new interpreter each time."""

import os
import subprocess
import sys

import numpy as np

from benchmarks.spec import Case, Size, Target, Workload

CASE = Case(
    "Starting Python and importing",
    {"well": "import optax", "safetrain": "from safetrain import radam"},
    unit="import",
    columns=("time",),
    plot=("time",),
    targets=(Target("At most 1.1x the time of `import optax`", "time", 1.1, "well"),),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    command = [sys.executable, "-c", CASE.variants[variant]]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return Workload(lambda i: np.int32(subprocess.run(command, env=env, check=True).returncode), 5)
