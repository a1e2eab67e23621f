"""A model so small that a hand-written loop spends its time dispatching."""

from benchmarks.spec import Case, Headline, Size, Target, Workload
from benchmarks.workloads import fits, loops, mlp

EVEN, SHORT = "1,536 rows", "1,797 rows"

CASE = Case(
    "Fitting a 64-32-10 MLP on digits: 400 epochs, batch 64",
    {**fits.VARIANTS, "scan": "lax.scan over each epoch", "keras": "Keras 3's fit"},
    unit="fit",
    settings=(EVEN, SHORT),
    columns=("time", "first", "compiles", "kept"),
    plot=("time", "first"),
    only={"common": (EVEN,), "keras": (SHORT,)},
    unchecked=("keras",),
    tolerance=1e-2,
    targets=(
        Target("2x the donated loop's speed", "time", 1 / 2, "well", EVEN),
        Target("At most 1.1x the scan's time", "time", 1.1, "scan", EVEN),
        Target("With a short last batch: at most 1.1x the scan's time", "time", 1.1, "scan", SHORT),
    ),
    headline=Headline("Fitting a small MLP", EVEN),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    data = tuple(array[: 1536 if setting == EVEN else None] for array in mlp.digits())
    widths, epochs = [64, 32, 10], size.pick(3, 400)
    if variant == "keras":
        train = loops.keras_fit(mlp.weights(widths), data, epochs, 64)
        return Workload(lambda i: train(), 2)
    fit = fits.fitter(variant, widths, epochs, 64)
    return Workload(lambda i: fits.summary(fit(data)), 8)
