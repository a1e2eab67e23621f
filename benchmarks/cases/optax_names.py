"""Every Optax name that recompiles on each un-jitted call."""

import optax

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import loops, optax_table

# These are given a function of the user's, which every call must run or trace.
_TAKE_A_FUNCTION = "lbfgs", "value_and_grad_from_state", "contrib.sophia"
_KINDS_THAT_DO = "linesearch", "conditionally", "microbatch"
CASE = Case(
    "The 36 Optax names that recompile",
    {
        "common": "optax, un-jitted",
        "well": "optax, jitted",
        "safetrain": "safetrain.optax, un-jitted",
        "safetrain_well": "safetrain.optax, jitted",
    },
    settings=tuple(optax_table.RECOMPILING),
    columns=("time", "compiles", "kept"),
    plot=("time",),
    targets=tuple(
        Target(f"{name}: at most 20x jitted Optax's time", "time", 20, "well", name)
        for name in optax_table.RECOMPILING
        if name not in _TAKE_A_FUNCTION and not any(kind in name for kind in _KINDS_THAT_DO)
    ),
    tolerance=2e-2,
    repeats=1,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    library = safetrain.optax if variant.startswith("safetrain") else optax
    state, step = optax_table.row(library, setting)
    batches = [optax_table.batch(i) for i in range(8)]
    run = step if loops.is_unjitted(variant) else loops.jit_for(variant)(step)
    advance = loops.carrying(lambda last, i: run(last[1], batches[i % 8]), (None, state))
    # By the eighth step RAdam has rectified, and whatever accumulates has just emitted.
    steps = 5 if variant == "common" else None
    return Workload(advance, steps, lambda last: last[0], check_early=True, warm_up=8)
