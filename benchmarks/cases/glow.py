"""Training Glow, with its steps unrolled, under `nn.scan` and under `Repeat`."""

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import glow

CASE = Case(
    "Training Glow: 3 levels of 32 steps",
    {**glow.VARIANTS, "floor": "floor: one step in each level, and no loop"},
    columns=(
        "compile",
        "compile_peak",
        "Temporaries bytes",
        "Parameters bytes",
        "time",
        "Bits/dim, first",
        "Bits/dim, last",
        "Inverse's error",
    ),
    plot=("compile", "compile_peak", "Temporaries bytes", "time"),
    unchecked=("floor",),
    tolerance=2e-2,
    seconds=600,
    gib=4,
    targets=(
        Target("Compiles 5x faster than unrolled", "compile", 1 / 5, "common"),
        Target("3x less host memory to compile", "compile_peak", 1 / 3, "common"),
        Target(
            "10x less activation memory with remat",
            "Temporaries bytes",
            1 / 10,
            "common",
            "",
            "safetrain_remat",
        ),
        Target("At most 1.15x the unrolled step's time", "time", 1.15, "common"),
    ),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    width, batch = size.pick((8, 2), (32, 8), (512, 16 * size.room))
    variant, depth = ("common", 1) if variant == "floor" else (variant, size.pick(2, 32))
    return glow.training(variant, width, depth, batch, size.pick(7, 15, 63))
