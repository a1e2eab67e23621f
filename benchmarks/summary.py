"""The headline table: a row for each of the main cases, against common and expert upstream."""

import dataclasses
from typing import Any

from benchmarks import compare, metrics
from benchmarks.metrics import Row
from benchmarks.ratios import Ratio
from benchmarks.results import Results

LEGEND = (
    "Common is upstream as it is commonly written, beside the least change to safetrain: an "
    "import, a flag or one call. Expert is the best of upstream's hand-tuned forms, beside "
    "safetrain used well. Memory reads upstream -> safetrain. With a sign it is what each step, "
    "trial or fit leaves behind, where under 100 KiB can be noise; otherwise it is the peak."
)
HEAD = ["Case", "Common: memory", "time", "Expert: memory", "time"]


@dataclasses.dataclass
class Line:
    """The rows that one line of the table compares. Any of them can be missing."""

    headline: dict[str, Any]
    table: list[Row]
    common: Row | None
    drop_in: Row | None
    expert: Row | None
    leanest: Row | None
    used_well: Row | None

    def cells(self) -> list[str]:
        return [
            self.headline["label"],
            self._memory(self.common, self.drop_in),
            self._time(self.common, self.drop_in),
            self._memory(self.leanest, self.used_well),
            self._time(self.expert, self.used_well),
        ]

    def _memory(self, *rows: Row | None) -> str:
        name = self.headline["memory"]
        values = [value for row in rows if row and (value := row.value(name)) is not None]
        if len(values) < len(rows):
            return "n/a"
        return " -> ".join("+" * (name == "kept" and v >= 0) + metrics.size(v) for v in values)

    def _time(self, theirs: Row | None, ours: Row | None) -> str:
        return compare.verdict(_speed(theirs, ours), short=True) or "n/a"

    def drop_in_against_expert(self) -> str:
        return self._time(self.expert, self.drop_in)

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


def _speed(theirs: Row | None, ours: Row | None) -> Ratio | None:
    return compare.ratio(theirs, ours) if theirs and ours else None


def line(results: Results, name: str) -> Line:
    headline = results["cases"][name]["headline"]
    setting = headline["setting"]
    table = [row for row in metrics.rows(results, name) if row.setting == setting]
    ours = compare.contenders(results, table, setting, ours=True)
    common = metrics.find(table, setting, "common")
    return Line(
        headline,
        table,
        common=None if common in compare.disagreements(results, table) else common,
        drop_in=metrics.find(ours, setting, "safetrain"),
        expert=compare.expert(results, table, setting),
        leanest=compare.expert(results, table, setting, headline["memory"]),
        used_well=compare.best(ours),
    )


def lines(results: Results) -> list[Line]:
    return [line(results, name) for name, case in results["cases"].items() if case["headline"]]


def grid(results: Results, wide: bool = False) -> list[list[str]]:
    """The table. A `wide` one has a column for what `notes` would say of the drop-in's time."""
    if not wide:
        return [HEAD, *(each.cells() for each in lines(results))]
    head = "Memory", "Time"
    return [
        [
            "Case",
            *(f"{what}, against {whom}" for whom in ("common", "expert") for what in head),
            "Time of the least change, against expert",
        ],
        *([*each.cells(), each.drop_in_against_expert()] for each in lines(results)),
    ]


def notes(results: Results, wide: bool = False) -> list[str]:
    """What the table's cells would hide."""
    found, slower = [], []
    for each in lines(results):
        troubles = [f"{row.label}: {row.trouble}" for row in each.table if row.trouble]
        remarks = [f"{row.label} {note}" for row in each.table if (note := row.note)]
        if troubles or remarks:
            found.append(f"{each.headline['label']}. {'. '.join([*troubles, *remarks])}.")
        speed = each.drop_in_against_expert()
        if each.drop_in is not each.used_well and speed.endswith("slower") and not wide:
            slower.append(f"{each.headline['label']} {speed.removesuffix(' slower')}")
    if slower:
        found.append(
            "The least change is no rewrite, and stays slower than the expert's form: "
            f"{', '.join(slower)}."
        )
    return found
