"""Every Optax name that recompiles on each un-jitted call."""

from typing import Any

import jax
import optax

from benchmarks.spec import Case, Size, Workload, safetrain
from benchmarks.workloads import loops, optax_table

CASE = Case(
    "The 36 Optax names that recompile",
    {
        "common": "optax, un-jitted",
        "well": "optax, jitted",
        "safetrain": "safetrain.optax, un-jitted",
    },
    settings=tuple(optax_table.RECOMPILING),
    columns=("time", "compiles", "rss_slope"),
    plot=("time",),
    tolerance=1e-2,
    repeats=1,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    state, step = optax_table.row(safetrain.optax if variant == "safetrain" else optax, setting)
    batches = [optax_table.batch(i) for i in range(8)]
    run: Any = jax.jit(step) if variant == "well" else step
    advance = loops.carrying(lambda last, i: run(last[1], batches[i % 8]), (None, state))
    steps = 5 if variant == "common" else size.pick(20, 100)
    return Workload(advance, steps, lambda last: last[0], check_early=True, warm_up=3)
