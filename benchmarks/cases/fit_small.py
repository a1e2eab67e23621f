"""A model so small that a hand-written loop spends its time dispatching."""

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import fits, loops, mlp

CASE = Case(
    "Fitting a 64-32-10 MLP on digits: 100 epochs, batch 32",
    {**fits.VARIANTS, "keras": "Keras 3's fit"},
    unit="fit",
    columns=("time", "first", "compiles"),
    plot=("time", "first"),
    unchecked=("keras",),
    tolerance=1e-2,
    targets=(Target("2x the donated loop's speed", "time", 1 / 2, "well"),),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    data, widths, epochs = mlp.digits(), [64, 32, 10], size.pick(3, 100)
    if variant == "keras":
        train = loops.keras_fit(mlp.weights(widths), data, epochs, 32)
        return Workload(lambda i: train(), 2)
    fit = fits.fitter(variant, widths, epochs, 32)
    return Workload(lambda i: fits.summary(fit(data)), 5)
