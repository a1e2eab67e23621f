"""The speed of an un-jitted `update`, on leaves of 1,000 values."""

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import updates

_RADAM, _AWAITED, _SMALL, _ADAM, _ADAMW = _SETTINGS = (
    "radam, 200 leaves",
    "radam, 200 leaves, awaited",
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
        *(
            Target(f"{s}: at most 1.15x jitted Optax's time", "time", 1.15, "well", s)
            for s in (_RADAM, _AWAITED)
        ),
        Target("adam: 20x un-jitted Optax's speed", "time", 1 / 20, "common", _ADAM),
        Target("adamw: 20x un-jitted Optax's speed", "time", 1 / 20, "common", _ADAMW),
    ),
    tolerance=2e-2,  # Upstream's RAdam is off by 1.2%.
)


def build(variant: str, size: Size, setting: str) -> Workload:
    name, leaves, *awaited = setting.replace(" leaves", "").split(", ")
    steps = 10 if variant == "common" else None
    count = size.pick(min(int(leaves), 20), int(leaves))
    return updates.updating(name, variant, count, steps, bool(awaited))
