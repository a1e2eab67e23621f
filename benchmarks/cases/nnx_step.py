"""NNX models so small that walking their graph is most of a call."""

import gc
from typing import Any

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import nnx_steps

_TRAIN, _FORWARD = _SETTINGS = "training, 16 blocks", "forward, 300 Variables"
_FULL = "Full collections"
CASE = Case(
    "2,000 jitted calls of a small NNX model",
    nnx_steps.VARIANTS,
    unit="call",
    settings=_SETTINGS,
    columns=("time", "first", _FULL),
    plot=("time",),
    only={"safetrain_donated": (_TRAIN,), "safetrain_tree": (_FORWARD,)},
    targets=(
        Target("Training: 5x nnx.jit's speed", "time", 1 / 5, "common", _TRAIN),
        Target("Training: at most 1.25x jit_partial's time", "time", 1.25, "well", _TRAIN),
        Target("Training: no full collection", _FULL, 0, None, _TRAIN),
        Target("Forward: 5x nnx.jit's speed", "time", 1 / 5, "common", _FORWARD),
    ),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    blocks = size.pick(2, 16 if setting == _TRAIN else 75)
    call, before = nnx_steps.call(variant, setting == _TRAIN, blocks, width=32, rows=8), [0]

    def full_collections() -> int:
        return int(gc.get_stats()[2]["collections"])

    def step(i: int) -> Any:
        if i == 2:  # The first after the warm-up.
            before[0] = full_collections()
        return call()

    def extras() -> dict[str, int]:
        return {_FULL: full_collections() - before[0]}

    return Workload(step, size.pick(20, 2000), check_early=True, extras=extras)
