"""Run the planned workers within a time budget, alone or side by side."""

import argparse
import itertools
import math
import threading
import time
from concurrent import futures
from typing import Any

import psutil
from rich import progress
from rich.console import Console

from benchmarks import results as store
from benchmarks.process import run_worker
from benchmarks.results import Results
from benchmarks.spec import GIB


def room_for(environment: dict[str, Any]) -> int:
    """How many workers fit side by side. On the CPU they would take each other's cores."""
    if environment["platform"] == "cpu":
        return 1
    shares = (
        environment["cores"] // 2,
        environment["host_bytes"] // (8 * GIB),
        (environment["device_bytes"] or 0) // (2 * GIB),
    )
    return max(1, min(8, *shares))


def stages(results: Results, jobs: list[Any], room: int, limited: bool) -> list[tuple[int, Any]]:
    """The jobs in groups, each with how many may run at once.

    With `limited` time, every case runs once before any runs twice, so a cut costs only repeats.
    """

    def width(job: Any) -> int:
        return room if results["cases"][job["case"]].get("side_by_side") else 1

    jobs = sorted(jobs, key=lambda job: (job["repeat"] * limited, width(job)))
    return [(count, list(group)) for count, group in itertools.groupby(jobs, width)]


def run(results: Results, jobs: list[Any], options: argparse.Namespace, console: Console) -> int:
    """Run the jobs that `results` lacks, saving after each. Returns how many the budget left."""
    platform = results["environment"]["platform"]
    usual = math.inf if platform == "cpu" else 4.5 if results["quick"] else 29
    minutes = options.minutes or usual
    deadline, stop = time.monotonic() + 60 * minutes, threading.Event()
    spare = psutil.virtual_memory().available * 0.75

    def attempt(job: Any, width: int) -> Any:
        """The job's run, or None if the budget ended it."""
        start = time.monotonic()
        if start >= deadline or stop.is_set():
            return None
        cap = options.max_seconds or results["cases"][job["case"]]["seconds"]
        outcome = run_worker(
            {**job, "platform": platform, "quick": results["quick"], "at_once": width},
            options.upstream_python if job["python"] else None,
            min(cap, deadline - start),
            options.max_gib * GIB if options.max_gib else spare / width,
            stop,
        )
        if outcome["status"] == "timed out" and deadline - start < cap:
            return None
        return {**job, **outcome, "at_once": width, "took": time.monotonic() - start}

    done = {store.identity(run) for run in results["runs"] if run["status"] != "failed"}
    jobs = [job for job in jobs if store.identity(job) not in done]
    room, finished = options.jobs or room_for(results["environment"]), 0
    columns = *progress.Progress.get_default_columns()[:2], progress.MofNCompleteColumn()
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=1) as bar:
        task = bar.add_task("Measuring", total=len(jobs))
        for width, group in stages(results, jobs, room, math.isfinite(minutes)):
            with futures.ThreadPoolExecutor(width) as pool:
                try:
                    started = [pool.submit(attempt, job, width) for job in group]
                    for run in filter(None, (f.result() for f in futures.as_completed(started))):
                        store.add(results, run, options.out)
                        finished += 1
                        bar.advance(task)
                        label = " ".join(filter(None, store.identity(run)[:4]))
                        outcome = f"{run['status']} ({run['took']:.0f} s)"
                        console.print(f"[{finished}/{len(jobs)}] {label}: {outcome}")
                except BaseException:
                    stop.set()
                    raise
    return len(jobs) - finished
