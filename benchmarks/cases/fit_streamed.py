"""One epoch over a memory-mapped file, and over one ten times as long."""

import tempfile
from typing import Any

import numpy as np

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import fits, mlp

CASE = Case(
    "One shuffled epoch over a file of digits",
    {
        "common": "loaded whole, a jitted loop",
        "well": "memory-mapped, a jitted, donated loop",
        "safetrain": "memory-mapped, safetrain.fit",
    },
    unit="fit",
    settings=("1x data", "10x data"),
    columns=("time", "peak", "File bytes"),
    plot=("time", "peak"),
    tolerance=2e-2,
    targets=(
        Target("At most 1.2x the mapped loop's time", "time", 1.2, "well", "1x data"),
        Target(
            "10x the data: at most 1.2x the mapped loop's time", "time", 1.2, "well", "10x data"
        ),
        Target("10x the data: at most 1.1x the peak", "peak", 1.1, "1x data:safetrain", "10x data"),
        Target("10x the data: at most 11x the time", "time", 11, "1x data:safetrain", "10x data"),
    ),
    large_arrays=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    x, y = mlp.digits()
    copies = size.pick(2, 60) * int(setting.partition("x")[0])
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as the workload)
    for _ in range(copies):
        file.write(x.tobytes())
    file.flush()
    labels, fit = np.tile(y, copies), fits.fitter(variant, [64, 32, 10], 1, 256)

    def step(i: int) -> Any:
        mapped = np.memmap(file.name, np.float32, "r", shape=(len(labels), 64))
        data = np.fromfile(file.name, np.float32).reshape(-1, 64) if variant == "common" else mapped
        return fits.summary(fit((data, labels)))

    return Workload(step, 4, extras=lambda: {"File bytes": copies * x.nbytes})
