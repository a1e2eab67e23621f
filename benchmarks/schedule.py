"""Run the planned workers within a time budget: in turns, singly or side by side."""

import argparse
import itertools
import math
import re
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import psutil
from rich.console import Console

from benchmarks import plan, summary
from benchmarks import results as store
from benchmarks.plan import Heat
from benchmarks.process import Limits, run_heat
from benchmarks.runner import Setup
from benchmarks.spec import GIB

# `--quick` promises 2 minutes on the CPU. What this leaves is for writing the report.
_QUICK_SECONDS = 110
# After this long, or a third of a longer budget, the headline's repeats wait for the other cases.
_HEADLINE_SECONDS = 480


def room_for(environment: dict[str, Any]) -> int:
    """How many workers fit side by side. On the CPU they would take each other's cores."""
    if environment["platform"] == "cpu":
        return 1
    shares = (
        environment["cores"] // 2,
        environment["host_bytes"] // (8 * GIB),
        (environment["device_bytes"] or 0) // (3 * GIB),
    )
    return max(1, min(8, *shares))


class Schedule:
    """Runs what the results lack, the headline first, and saves them after each heat."""

    def __init__(self, setup: Setup, options: argparse.Namespace, console: Console) -> None:
        self._setup, self._options, self._console = setup, options, console
        self._results, self._env = setup.results, setup.results["environment"]
        self._readme_only = options.quick and not options.case
        usual = _QUICK_SECONDS if self._readme_only and not options.repeats else math.inf
        if self._env["platform"] != "cpu":
            usual = 60 * (4.5 if options.quick else 29)
        self._deadline = options.started + (60 * options.minutes if options.minutes else usual)
        self._stop = threading.Event()
        self._spare = psutil.virtual_memory().available * 0.75
        self._room = 1 if setup.exclusive else options.jobs or room_for(self._env)
        self._tried = {store.identity(run): run["status"] for run in self._results["runs"]}
        self._said: set[str] = set()
        self._finished = self._total = 0

    def run(self) -> int:
        """Returns how many runs the budget left."""
        setup, options = self._setup, self._options
        planned = plan.heats(self._results, setup.names, setup.other, options.repeats)
        due = [[job for job in heat if self._status(job) != "ok"] for heat in planned]
        if self._readme_only:
            due = [[job for job in heat if job["variant"] in summary.LEAST_CHANGE] for heat in due]
        first = [heat for heat in due if heat and plan.is_headline(self._results, heat[0])]
        rest = [] if self._readme_only else [heat for heat in due if heat and heat not in first]
        self._total = sum(map(len, first + rest))
        self._run_all([heat for heat in first if not heat[0]["repeat"]])
        early = [heat for heat in rest if plan.is_early(self._results, heat[0])]
        rest = [heat for heat in rest if heat not in early]
        self._run_all(early)
        repeats = itertools.chain((heat for heat in first if heat[0]["repeat"]), self._further())
        share = max(_HEADLINE_SECONDS, (self._deadline - options.started) / 3)
        while time.monotonic() < options.started + share and (heat := next(repeats, None)):
            self._run_all([heat])
        rest.sort(key=lambda heat: (heat[0]["repeat"], self._width(heat)))
        self._run_all([heat for heat in rest if not heat[0]["repeat"]])
        for heat in repeats:
            self._run_all([heat])
        self._run_all([heat for heat in rest if heat[0]["repeat"]])
        return self._total - self._finished

    def _further(self) -> Iterator[Heat]:
        if self._options.repeats or self._options.quick:
            return
        for heat in plan.further_heats(self._results, self._setup.names):
            if time.monotonic() > self._deadline:
                return
            self._total += len(heat)
            yield heat

    def _status(self, job: Any) -> str | None:
        return self._tried.get(store.identity(job))

    def _width(self, heat: Heat) -> int:
        """How many of its workers may run at once. A retry has the machine to itself."""
        may_overlap = self._results["cases"][heat[0]["case"]]["side_by_side"]
        needs_quiet = plan.is_headline(self._results, heat[0]) or any(map(self._status, heat))
        return self._room if may_overlap and not needs_quiet else 1

    def _needs(self, heat: Heat) -> int:
        """The bytes that each worker takes, with a GPU's context."""
        gib: int = self._results["cases"][heat[0]["case"]]["gib"]
        return (gib + (self._env["platform"] == "gpu")) * GIB

    def _split(self, heat: Heat) -> Iterator[Heat]:
        """The heat as it is if its workers can take turns, or else each by itself."""
        card = 0.75 * (self._env["device_bytes"] or math.inf)
        fits = len(heat) * self._needs(heat) <= min(self._spare, card)
        lacked_memory = "out of memory" in map(self._status, heat)
        if fits and self._width(heat) == 1 and not self._setup.exclusive and not lacked_memory:
            yield heat
        else:
            yield from ([job] for job in heat)

    def _run_all(self, heats: list[Heat]) -> None:
        for width, group in itertools.groupby(heats, self._width):
            with futures.ThreadPoolExecutor(width) as pool:
                try:
                    parts = [part for heat in group for part in self._split(heat)]
                    started = [pool.submit(self._attempt, part, width) for part in parts]
                    for future in futures.as_completed(started):
                        self._record(future.result())
                except BaseException:
                    self._stop.set()
                    raise

    def _attempt(self, heat: Heat, width: int) -> list[Any]:
        """The runs of the heat's workers, but for those that the budget ended."""
        options, others = self._options, (len(heat) - 1) * self._needs(heat)
        limits = Limits(
            options.max_seconds or self._results["cases"][heat[0]["case"]]["seconds"],
            options.max_gib * GIB if options.max_gib else self._spare / width - others,
            self._deadline,
            self._stop,
        )
        if limits.are_over:
            return []
        machine = {
            "platform": self._env["platform"],
            "device_bytes": self._env["device_bytes"],
            "quick": self._results["quick"],
            "alone": width == len(heat) == 1,
        }
        outcomes = run_heat([{**job, **machine} for job in heat], limits, options.upstream_python)
        how = {"at_once": width, "heat": uuid.uuid4().hex[:8] if heat[1:] else None}
        return [{**job, **x, **how} for job, x in zip(heat, outcomes, strict=True) if x]

    def _record(self, runs: list[Any]) -> None:
        for run in runs:
            self._pass_on(run.pop("log"))
            store.add(self._results, run, self._options.out)
        self._finished += len(runs)
        if runs:
            label = " ".join(filter(None, (runs[0]["case"], runs[0]["setting"])))
            label += f" {runs[0]['variant']}" * (len(runs) == 1)
            label += " (memory)" * (runs[0]["measures"] == "memory")
            bad = [f"{run['variant']} {run['status']}" for run in runs if run["status"] != "ok"]
            elapsed = time.monotonic() - self._options.started
            place = f"[{self._finished}/{self._total}, {elapsed:.0f} s]"
            self._console.print(f"{place} {label}: {', '.join(bad) or 'ok'}")

    def _pass_on(self, log: list[str]) -> None:
        """Show a worker's warnings and errors, unless another's differed only in numbers."""
        new = [line for line in log if re.sub(r"\d+", "", line) not in self._said]
        self._said.update(re.sub(r"\d+", "", line) for line in log)
        if new:
            print(*log[-40:], sep="\n", file=sys.stderr)
