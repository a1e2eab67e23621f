"""An un-jitted update on so many leaves that one program for it is dear to compile."""

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import loops, updates

LEAVES = {"900 leaves": 900, "2,000 leaves": 2_000, "10,000 leaves": 10_000}
CASE = Case(
    "An Adam update on thousands of leaves",
    updates.VARIANTS,
    unit="update",
    settings=tuple(LEAVES),
    columns=("first", "time", "peak"),
    plot=("peak", "time"),
    targets=tuple(
        Target(f"{s}: at most 2x un-jitted Optax's peak", "peak", 2, "common", s)
        for s in ("2,000 leaves", "10,000 leaves")
    ),
    # 10,000 take minutes and many GiB to compile.
    only={"well": tuple(LEAVES)[:2], "donated": ("900 leaves",), "safetrain_well": ("900 leaves",)},
    repeats=1,
    gib=2,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    params = updates.tree(size.pick(20, LEAVES[setting]), 4)
    tx = updates.optimizer("adam", variant)
    update = updates.update_for(variant, tx)
    step = loops.carrying(lambda last, i: update(params, last[1]), (None, tx.init(params)))
    return Workload(step, 3, lambda last: last[0])
