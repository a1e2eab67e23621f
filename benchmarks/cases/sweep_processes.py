"""A sweep that starts a process for each trial, and one script that is run again unchanged."""

import statistics

import numpy as np

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads.trials import VARIANTS, Sweep, Trial

_NEW, _SAME = _SETTINGS = "a new rate, decay and dropout", "the same script again"
_FIRST, _COMPILES = "First step, seconds", "Compiles after the first trial"
CASE = Case(
    "A process for each trial, with a disk cache",
    VARIANTS,
    unit="trial",
    settings=_SETTINGS,
    columns=("time", _FIRST, _COMPILES),
    plot=("time", _FIRST),
    targets=(
        Target("0 compiles from the second trial", _COMPILES, 0, None, _NEW),
        Target("The first step is 4x as fast as upstream's", _FIRST, 1 / 4, "common", _NEW),
        Target("Run again, at most 1.1x upstream's first step", _FIRST, 1.1, "common", _SAME),
    ),
    only={"well": (_NEW,)},
    tolerance=1e-2,
    gib=2,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    sweep, trials = Sweep(variant, size.pick("Linen MLP", "Linen")), list[Trial]()

    def start_a_process(i: int) -> np.float32:
        trials.extend(sweep.run([i if setting == _NEW else 0]))
        return np.float32(trials[-1].loss)

    def extras() -> dict[str, float]:
        return {
            _FIRST: statistics.median(trial.first_step_seconds for trial in trials[2:]),
            _COMPILES: sum(trial.all_compiles for trial in trials[1:]),
        }

    return Workload(start_a_process, size.pick(2, 8, 1), extras=extras)
