"""Twelve trials of `sweep_processes`, on two joblib workers. A sweep's cache starts empty."""

import collections

import numpy as np

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads.trials import VARIANTS, Sweep

_MOST = "Most compiles of the step in a worker"
CASE = Case(
    "Trials on two joblib workers, with a disk cache",
    VARIANTS,
    unit="sweep",
    columns=("time", _MOST),
    plot=("time", _MOST),
    targets=(Target("At most one compile of the step in each worker", _MOST, 1),),
    tolerance=1e-2,
    repeats=1,
    seconds=600,
    gib=3,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    compiles = collections.Counter[int]()

    def sweep(i: int) -> np.ndarray:
        trials = Sweep(variant, size.pick("Linen MLP", "Linen")).run(range(size.pick(4, 12)), 2)
        for trial in trials:
            compiles[trial.process] += trial.step_compiles
        return np.array([trial.loss for trial in trials])

    return Workload(sweep, 2, extras=lambda: {_MOST: max(compiles.values())})
