"""What `python -m safetrain` adds to the start of a program, in a new interpreter each time."""

import os
import subprocess
import sys

import numpy as np

from benchmarks.spec import Case, Size, Target, Workload

_SETTINGS = "import jax", "import jax, optax, flax.linen, flax.nnx"
CASE = Case(
    "Starting Python and importing",
    {"well": "python", "safetrain": "python -m safetrain"},
    unit="start",
    settings=_SETTINGS,
    columns=("time",),
    plot=("time",),
    targets=tuple(
        Target(f"`{s}`: at most 0.3 s more", "time", 0.3, "well", s, difference=True)
        for s in _SETTINGS
    ),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    command = [sys.executable, *CASE.variants[variant].split()[1:], "-c", setting]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return Workload(lambda i: np.int32(subprocess.run(command, env=env, check=True).returncode), 5)
