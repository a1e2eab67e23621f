"""How compiling Glow's training step grows with its depth."""

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import glow

CASE = Case(
    "Compiling Glow's training step, by depth",
    {name: glow.VARIANTS[name] for name in ("common", "well", "safetrain")},
    settings=("4", "16", "64", "320"),
    columns=("compile", "compile_peak"),
    plot=("compile", "compile_peak"),
    tolerance=5e-2,
    seconds=100,
    repeats=1,
    gib=4,
    side_by_side=True,
    targets=(
        Target(
            "320 steps a level: at most 1.5x the compile time of 4",
            "compile",
            1.5,
            "4:safetrain",
            "320",
        ),
    ),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    return glow.training(
        variant, size.pick(8, 32, 128), int(setting), size.pick(2, 2, 2 * size.room), 1
    )
