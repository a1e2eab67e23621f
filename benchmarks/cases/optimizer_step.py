"""The speed of an un-jitted `update`, on leaves of 1,000 values."""

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import updates

_RADAM, _SMALL, _ADAM, _ADAMW = _SETTINGS = (
    "radam, 200 leaves",
    "radam, 2 leaves",
    "adam, 200 leaves",
    "adamw, 200 leaves",
)
CASE = Case(
    "One optimizer update",
    updates.VARIANTS,
    settings=_SETTINGS,
    columns=("time", "first", "compiles"),
    plot=("time",),
    targets=(
        Target("radam, 200 leaves: 30x un-jitted Optax's speed", "time", 1 / 30, "common", _RADAM),
        Target("radam, 2 leaves: 100x un-jitted Optax's speed", "time", 1 / 100, "common", _SMALL),
        Target(
            "radam, 200 leaves: at most 1.15x jitted Optax's time", "time", 1.15, "well", _RADAM
        ),
        Target("adam: 20x un-jitted Optax's speed", "time", 1 / 20, "common", _ADAM),
        Target("adamw: 20x un-jitted Optax's speed", "time", 1 / 20, "common", _ADAMW),
    ),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    name, leaves = setting.removesuffix(" leaves").split(", ")
    steps = 10 if variant == "common" else size.pick(100, 80_000 // (int(leaves) + 4))
    return updates.updating(name, variant, size.pick(min(int(leaves), 20), int(leaves)), steps)
