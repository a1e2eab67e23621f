"""A model whose steps dwarf their dispatch, and whose state is most of the memory."""

from benchmarks.spec import Case, Headline, Size, Target, Unavailable, Workload
from benchmarks.workloads import fits, mlp

CASE = Case(
    "Fitting an MLP of 100 MiB on digits, batch 32",
    {
        **fits.VARIANTS,
        "scheduled": "the donated loop, with XLA's scheduler for least memory",
        "safetrain_step": "a loop over safetrain.train_step",
    },
    unit="fit",
    columns=("time", "array_peak", "compiles"),
    plot=("time", "array_peak"),
    tolerance=2e-2,
    targets=(
        Target("At most 1.05x the faster loop's time", "time", 1.05, "expert"),
        Target("At most 1.05x the donated loop's peak", "array_peak", 1.05, "well"),
        Target("At most 1.05x the leanest loop's peak", "array_peak", 1.05, "expert"),
        Target("2x less peak memory than the loop without donation", "array_peak", 0.5, "common"),
    ),
    headline=Headline("Fitting a large MLP", memory="array_peak"),
    large_arrays=True,
    gib=4,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    if variant == "scheduled" and size.device_bytes:
        raise Unavailable("that scheduler is the CPU's")
    data = tuple(array[: size.pick(128, 512, 1792)] for array in mlp.digits())
    widths = [64, *[size.pick(512, 2560)] * 5, 10]
    fit = fits.fitter(variant, widths, size.pick(1, 1, 10), 32)
    return Workload(lambda i: fits.summary(fit(data)), 4)
