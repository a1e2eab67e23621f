"""The wrappers that end in a segfault when they are not jitted."""

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import updates

_SETTINGS = "MultiSteps", "apply_if_finite"
CASE = Case(
    "Un-jitted wrappers around Adam, on 2 leaves",
    updates.VARIANTS,
    settings=_SETTINGS,
    plot=("time", "kept"),
    targets=(
        *(
            Target(f"{s}: 100x un-jitted Optax's speed", "time", 0.01, "common", s)
            for s in _SETTINGS
        ),
        *(Target(f"{s}: under 1 KiB a step", "kept", 1024, None, s) for s in _SETTINGS),
    ),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    steps = size.pick(8, 16) if variant == "common" else size.pick(2000, 10_000)
    return updates.updating(setting, variant, 2, steps)
