"""Find out what the machine has, and open the results. This process never starts JAX."""

import argparse
import dataclasses
import datetime
import json
import sys
from typing import Any

from benchmarks import results as store
from benchmarks.cases import NAMES
from benchmarks.process import Job, Limits, run_heat
from benchmarks.results import Results, UsageError

_MUST_MATCH = "platform", "device", "processor", "cores", "versions"


@dataclasses.dataclass
class Setup:
    """What to run, and where to.

    Attributes:
        other: The label of the interpreter that `--upstream-python` names, if any.
        exclusive: Only one worker may be alive at a time.
    """

    results: Results
    names: list[str]
    other: str = ""
    exclusive: bool = False


def describe(platform: str | None, names: list[str], python: str | None = None) -> Any:
    """Ask a worker for its device and versions, and for the declarations of `names`."""
    job = {"case": None, "platform": platform, "describe": names, "python": python}
    try:
        (answer,) = run_heat([job], Limits(300), python)
    except OSError as error:
        raise UsageError(f"Cannot run {python}: {error.strerror}.") from None
    # JAX only logs why a plugin did not load, and goes on with the CPU.
    sys.stderr.writelines(f"{line}\n" for line in answer["log"])
    if answer["status"] == "ok":
        return answer
    where = f"under {python or 'this Python'}, so nothing was measured.\n{answer['detail']}\n"
    if answer["detail"].startswith("ModuleNotFoundError"):
        raise UsageError(f"A worker cannot start {where}Install the `bench` extra.")
    if platform == "cpu":
        raise UsageError(f"A worker cannot start {where}".strip())
    raise UsageError(
        f"JAX found no GPU that works {where}Check nvidia-smi and install the `cuda13` extra "
        "(`cuda` for CUDA 12), or use --device cpu."
    )


def is_exclusive(platform: str) -> bool:
    """Whether the card admits one process at a time. Asking for it twice covers every reason."""
    job: Job = {"case": None, "platform": platform, "describe": []}
    return platform == "gpu" and any(a["status"] != "ok" for a in run_heat([job] * 2, Limits(300)))


def prepare(options: argparse.Namespace) -> Setup:
    exists = (options.out / "results.json").exists()
    if exists and not options.resume:
        raise UsageError(
            f"{options.out} already holds results. Pass --resume to go on, or another --out."
        )
    found = describe(options.device, [name for name in NAMES if name in (options.case or NAMES)])
    cases = {
        name: case
        for name, case in found["cases"].items()
        if options.case or case["in_quick"] or not options.quick
    }
    results: Results = {
        "format": store.FORMAT,
        "date": datetime.date.today().isoformat(),
        "quick": options.quick,
        "environment": found["environment"],
        "other_environments": {},
        "cases": {},
        "runs": [],
    }
    if exists:
        fresh, results = results, store.load(options.out)
        _check_same_machine(results, fresh)
        for name in _changed(results, cases):
            print(
                f"Keeping {name} as it is: the case has changed since it was run.", file=sys.stderr
            )
            del cases[name]
    results["cases"].update(cases)
    platform = found["environment"]["platform"]
    setup = Setup(results, list(cases), exclusive=options.jobs == 1)
    if not setup.exclusive and is_exclusive(platform):
        print("The card admits one process at a time, so workers run singly.", file=sys.stderr)
        setup.exclusive = True
    if options.upstream_python:
        other = describe(platform, [], options.upstream_python)["environment"]
        setup.other = ", ".join(
            f"{name} {other['versions'].get(name)}" for name in ("jax", "flax", "optax")
        )
        results["other_environments"][setup.other] = other
    return setup


def _check_same_machine(saved: Results, fresh: Results) -> None:
    old, new = ({"quick": each["quick"], **each["environment"]} for each in (saved, fresh))
    for key in ("quick", *_MUST_MATCH):
        was, now = old[key], new[key]
        if key == "versions":  # A package can be added, so that what was skipped can run.
            now = {name: now.get(name) for name in was}
        if was != now:
            raise UsageError(
                f"Cannot resume: `{key}` was {was} and is now {now}. Choose another --out."
            )
    saved["environment"]["versions"] = new["versions"]


def _changed(saved: Results, cases: dict[str, Any]) -> list[str]:
    """The cases whose saved runs were of another workload than today's."""
    started = {run["case"] for run in saved["runs"]}
    return [
        name
        for name, case in cases.items()
        if name in started and json.dumps(case) != json.dumps(saved["cases"][name])
    ]
