"""NNX models so small that walking their graph is most of a call."""

import gc
from typing import Any

from benchmarks.spec import Case, Headline, Size, Target, Workload
from benchmarks.workloads import nnx_steps

_TRAIN, _FORWARD = _SETTINGS = "training, 16 blocks", "forward, 300 Variables"
_FULL = "Full collections / 1,000 calls"
_WARM_UP = 10
CASE = Case(
    "Jitted calls of a small NNX model",
    nnx_steps.VARIANTS,
    unit="call",
    settings=_SETTINGS,
    columns=("time", "kept", _FULL),
    plot=("time",),
    only=nnx_steps.only(_TRAIN, _FORWARD),
    targets=(
        Target("Training: 5x nnx.jit's speed", "time", 1 / 5, "common", _TRAIN),
        Target("Training: at most 1.25x jit_partial's time", "time", 1.25, "well", _TRAIN),
        Target(
            "Training, donated: at most 1.1x the expert's time",
            "time",
            1.1,
            "expert",
            _TRAIN,
            "safetrain_donated",
        ),
        Target("Training: no full collection", _FULL, 0, None, _TRAIN),
        Target("Forward: 5x nnx.jit's speed", "time", 1 / 5, "common", _FORWARD),
    ),
    in_quick=True,
    headline=Headline("Calling a small jitted NNX step", _TRAIN),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    blocks = 16 if setting == _TRAIN else size.pick(2, 75)
    call = nnx_steps.call(variant, setting == _TRAIN, blocks, width=32, rows=8)
    seen = {"calls": 0, "collections": 0}

    def step(i: int) -> Any:
        """Counts around the call, since the worker makes collections of its own."""
        before = gc.get_stats()[2]["collections"]
        result = call()
        if i >= _WARM_UP:
            seen["calls"] += 1
            seen["collections"] += gc.get_stats()[2]["collections"] - before
        return result

    def extras() -> dict[str, float]:
        return {_FULL: 1000 * seen["collections"] / seen["calls"]}

    steps = size.pick(300, 1000) if variant in ("common", "safetrain") else None
    return Workload(step, steps, check_early=True, warm_up=_WARM_UP, extras=extras)
