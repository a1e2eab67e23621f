"""Programs with no change of code, without `python -m safetrain` and with it."""

from benchmarks.spec import Case, Headline, Size, Target, Unavailable, Workload, safetrain
from benchmarks.workloads.unchanged import PROGRAMS

CASE = Case(
    "Unchanged programs, whose leak is inside a library",
    {
        "common": "python",
        "well": "python, rewritten",
        "safetrain": "python -m safetrain",
        "safetrain_well": "python -m safetrain, rewritten",
    },
    unit="round",
    settings=tuple(PROGRAMS),
    columns=("time", "compiles", "kept"),
    plot=("time", "kept"),
    targets=tuple(
        target
        for name in PROGRAMS
        for target in (
            Target(f"{name}: 0 compiles a round", "compiles", 0, None, name),
            Target(f"{name}: under 0.1 MiB a round", "kept", 0.1 * 2**20, None, name),
        )
    ),
    tolerance=2e-2,  # Upstream's RAdam is off by 1.2%.
    repeats=1,
    side_by_side=True,
    in_quick=True,
    headline=Headline("Calling odeint in a loop", "odeint"),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    if variant.startswith("safetrain"):
        safetrain.install()  # What the flag does before it starts the program.
    try:
        one_round = PROGRAMS[setting](variant.endswith("well"))
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed: add the `libraries` extra") from None
    # A sweep compiles in its first two trials. By step 8 RAdam has rectified, and MultiSteps emits.
    warm_up = 8 if setting.startswith("optax") else 3
    steps = {"common": size.pick(4, 6), "safetrain": size.pick(60, 100)}.get(variant)
    if steps and CASE.headline and setting == CASE.headline.setting:
        # A slow leak shows in RSS only over hundreds of rounds.
        steps = size.pick(12, 40, 20) if variant == "common" else size.pick(100, 400, 200)
    return Workload(one_round, steps, warm_up=warm_up, check_early=True)
