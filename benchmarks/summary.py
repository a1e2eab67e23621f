"""The headline tables: the main cases against upstream as commonly written, and hand-tuned."""

import dataclasses
import itertools
import statistics
from typing import Any

from benchmarks import compare, metrics
from benchmarks.metrics import Row
from benchmarks.ratios import Ratio
from benchmarks.results import Results

LEAST_CHANGE = "common", "safetrain"
"""The variants that the README's table compares."""

NOISE_BYTES = 1 << 20
"""About how far RSS drifts, up or down, in a process that keeps nothing."""

_MISSING = "not measured"


@dataclasses.dataclass
class Line:
    """The rows that one line of the tables compares. Any of them can be missing."""

    program: str
    case: dict[str, Any]
    table: list[Row]
    common: Row | None
    drop_in: Row | None
    expert: Row | None
    leanest: Row | None
    used_well: Row | None

    def memory(self, row: Row | None) -> str:
        name = self.case["headline"]["memory"]
        if row and row.trouble:
            return row.trouble.partition(" (")[0].partition(":")[0]
        if row is None or (value := row.value(name)) is None:
            return _MISSING
        if name != "kept":
            return f"{metrics.size(value)} peak"
        if all(map(_keeps_arrays, row.runs_for(name))):
            value = max(value, row.value("live_slope") or 0)
        elif statistics.median(row.values("kept_in_all")) < NOISE_BYTES:
            return "flat"
        return f"+{metrics.size(value)} per {self.case['unit']}"

    @property
    def failed_drop_in(self) -> Row | None:
        return next((row for row in self.table if row.variant == "safetrain" and row.trouble), None)

    @property
    def is_decided(self) -> bool:
        """Whether the samples say how the least change compares in speed."""
        speed = _speed(self.common, self.drop_in)
        return speed is not None and speed.outcome != "inconclusive"

    def unsettled(self) -> set[str]:
        """The variants to run again: those of an open comparison, and any that could join it."""
        again: set[str] = set()
        for theirs, ours in (self.common, self.drop_in), (self.expert, self.used_well):
            speed = _speed(theirs, ours)
            if theirs and ours and speed and not speed.is_settled:
                slowest = 1.25 * max(theirs.value("time") or 0, ours.value("time") or 0)
                fastest = min(theirs.value("time") or 0, ours.value("time") or 0) / 1.25
                near = (row for row in self.table if fastest < (row.value("time") or 0) < slowest)
                again.update(row.variant for row in near if not row.python)
        return again


def _keeps_arrays(run: metrics.Run) -> bool:
    """Arrays are counted exactly, so a rise at every sample is real however small."""
    live = [count for _, count in metrics.series(run, "live")]
    return len(live) > 1 and all(before < after for before, after in itertools.pairwise(live))


def _speed(theirs: Row | None, ours: Row | None) -> Ratio | None:
    return compare.ratio(theirs, ours) if theirs and ours else None


def _verdict(theirs: Row | None, ours: Row | None) -> str:
    return compare.verdict(_speed(theirs, ours), short=True) or _MISSING


def line(results: Results, name: str) -> Line:
    case = results["cases"][name]
    setting = case["headline"]["setting"]
    table = [row for row in metrics.rows(results, name) if row.setting == setting]
    ours = compare.contenders(results, table, setting, ours=True)
    common = metrics.find(table, setting, "common")
    return Line(
        case["headline"]["label"],
        case,
        table,
        common=None if common in compare.disagreements(results, table) else common,
        drop_in=metrics.find(ours, setting, "safetrain"),
        expert=compare.expert(results, table, setting),
        leanest=compare.expert(results, table, setting, case["headline"]["memory"]),
        used_well=compare.best(ours),
    )


def lines(results: Results) -> list[Line]:
    return [line(results, name) for name, case in results["cases"].items() if case["headline"]]


def against_common(found: list[Line]) -> list[list[str]]:
    """The README's table."""
    return [
        ["Program", "Memory upstream", "Memory with safetrain", "Speed with safetrain"],
        *(
            [
                x.program,
                x.memory(x.common),
                x.memory(x.drop_in or x.failed_drop_in),
                _verdict(x.common, x.drop_in),
            ]
            for x in found
        ),
    ]


def against_expert(found: list[Line]) -> list[list[str]]:
    return [
        [
            "Program",
            "Memory, tuned upstream",
            "Memory, tuned safetrain",
            "Speed of tuned safetrain against tuned upstream",
            "Speed of untuned safetrain against tuned upstream",
        ],
        *(
            [
                x.program,
                x.memory(x.leanest),
                x.memory(x.used_well),
                _verdict(x.expert, x.used_well),
                _verdict(x.expert, x.drop_in),
            ]
            for x in found
        ),
    ]
