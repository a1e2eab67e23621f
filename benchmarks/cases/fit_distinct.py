"""An architecture search, in which a cache has nothing to gain and must cost no memory."""

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import architectures

CASE = Case(
    "300 fits whose programs all differ",
    {"common": "a fit function that jits and donates its own step", "safetrain": "safetrain.fit"},
    unit="fit",
    columns=("time", "compiles", "peak", "rss_slope"),
    targets=(
        Target("Within 64 MiB of the fit function", "peak", 64 * 2**20, "common", difference=True),
        Target("Flat: under 0.1 MiB a fit", "rss_slope", 0.1 * 2**20),
    ),
    repeats=1,
    seconds=600,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    return Workload(architectures.fitter(variant), size.pick(2, 298))
