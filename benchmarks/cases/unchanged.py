"""Programs with no change of code, without `python -m safetrain` and with it."""

from benchmarks.spec import Case, Size, Target, Unavailable, Workload, safetrain
from benchmarks.workloads.unchanged import PROGRAMS

CASE = Case(
    "Unchanged programs, whose leak is inside a library",
    {"common": "python", "well": "python, rewritten", "safetrain": "python -m safetrain"},
    unit="round",
    settings=tuple(PROGRAMS),
    columns=("time", "compiles", "rss_slope"),
    plot=("time", "rss_slope"),
    targets=tuple(
        target
        for name in PROGRAMS
        for target in (
            Target(f"{name}: 0 compiles a round", "compiles", 0, None, name),
            Target(f"{name}: under 0.1 MiB a round", "rss_slope", 0.1 * 2**20, None, name),
        )
    ),
    repeats=2,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    if variant == "safetrain":
        safetrain.install()  # What the flag does before it starts the program.
    try:
        one_round = PROGRAMS[setting](variant == "well")
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed: add the `libraries` extra") from None
    # A sweep compiles in its first two trials, and MultiSteps first emits in its fourth step.
    warm_up = 4
    steps = size.pick(2, 8 if variant == "common" else 100)
    return Workload(one_round, steps, warm_up=warm_up, check_early=True)
