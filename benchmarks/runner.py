"""Decide which workers to run. This process never starts JAX."""

import argparse
import datetime
import math
from collections.abc import Iterator
from typing import Any

from benchmarks import results as store
from benchmarks.cases import NAMES
from benchmarks.process import run_worker
from benchmarks.results import Results, UsageError

UPSTREAM = ("common", "well")


def describe(platform: str | None, names: list[str], python: str | None = None) -> Any:
    """Ask a worker for its device and versions, and for the declarations of `names`."""
    job = {"case": None, "platform": platform, "describe": names}
    try:
        answer = run_worker(job, python, 300, math.inf)
    except OSError as error:
        raise UsageError(f"Cannot run {python}: {error.strerror}.") from None
    if answer["status"] == "ok":
        return answer
    if platform == "gpu":
        raise UsageError(
            f"JAX found no GPU under {python or 'this Python'}, so nothing was measured. Check "
            "nvidia-smi and install the `cuda` extra, or use --device cpu."
        )
    raise UsageError(f"A worker cannot start ({answer['detail']}). Install the `bench` extra.")


def prepare(options: argparse.Namespace) -> tuple[Results, list[str], str]:
    """The results to add to, the cases to run, and the label of the other interpreter."""
    exists = (options.out / "results.json").exists()
    if exists and not options.resume:
        raise UsageError(
            f"{options.out} already holds results. Pass --resume to go on, or another --out."
        )
    found = describe(options.device, options.case or NAMES)
    names = [
        n
        for n, case in found["cases"].items()
        if options.case or case["in_quick"] or not options.quick
    ]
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
        for key in ("quick", "environment"):
            if fresh[key] != results[key]:
                raise UsageError(
                    f"Cannot resume: `{key}` was {results[key]} and is now {fresh[key]}. "
                    "Choose another --out."
                )
    results["cases"].update((name, found["cases"][name]) for name in names)
    label = ""
    if options.upstream_python:
        other = describe(found["environment"]["platform"], [], options.upstream_python)[
            "environment"
        ]
        label = ", ".join(
            f"{name} {other['versions'].get(name)}" for name in ("jax", "flax", "optax")
        )
        results["other_environments"][label] = other
    return results, names, label


def plan(results: Results, names: list[str], other: str, repeats: int | None) -> Iterator[Any]:
    """Each repeat runs the variants in the opposite order, so that drift favours none."""
    for name in names:
        case = results["cases"][name]
        for setting in case["settings"]:
            variants = [v for v in case["variants"] if setting in case["only"].get(v, [setting])]
            order = [(v, "") for v in variants] + [
                (v, other) for v in variants if other and v in UPSTREAM
            ]
            for repeat in range(repeats or case["repeats"] or (2 if results["quick"] else 3)):
                for variant, python in order[:: -1 if repeat % 2 else 1]:
                    yield {
                        "case": name,
                        "setting": setting,
                        "variant": variant,
                        "python": python,
                        "repeat": repeat,
                    }
