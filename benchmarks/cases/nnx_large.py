"""An NNX model whose arithmetic dwarfs the walk over its graph."""

import jax

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import nnx_steps

_TRAIN, _FORWARD = _SETTINGS = "training", "forward"
CASE = Case(
    "An NNX model of 96 MiB, batch 256, with each call awaited",
    nnx_steps.VARIANTS,
    unit="call",
    settings=_SETTINGS,
    columns=("time", "first", "array_peak"),
    plot=("time", "array_peak"),
    only=nnx_steps.only(_TRAIN, _FORWARD),
    targets=tuple(
        Target(f"{s.capitalize()}: no {word} than nnx.jit", metric, 1, "common", s)
        for s in _SETTINGS
        for word, metric in [("slower", "time"), ("larger", "array_peak")]
    ),
    large_arrays=True,
    gib=2,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    call = nnx_steps.call(
        variant, setting == _TRAIN, 6, size.pick(64, 2048), size.pick(8, 256, 4096)
    )
    return Workload(lambda i: jax.block_until_ready(call()), size.pick(2, 10), check_early=True)
