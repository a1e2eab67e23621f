"""Cross-validation over 16 architectures: each round fits every one anew."""

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import architectures

CASE = Case(
    "16 architectures in rotation",
    {
        "common": "a fit function that jits and donates its own step",
        "well": "a jitted, donated step kept for each architecture",
        "scan": "a scan over each epoch, kept for each architecture",
        "safetrain": "safetrain.fit",
    },
    unit="round",
    targets=(Target("0 compiles from the third round", "compiles", 0),),
    repeats=1,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    fit = architectures.fitter(variant)
    return Workload(lambda i: [fit(n) for n in range(size.pick(2, 16))], size.pick(2, 6))
