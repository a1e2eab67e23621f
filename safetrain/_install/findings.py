"""What one process has to report, as plain data that a worker can send."""

import collections
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from safetrain._install import state

if TYPE_CHECKING:
    from safetrain._compile.report.lines import Record

_OUTSIDE_THE_CACHE = (
    "JAX compiles it outside safetrain's cache, as it does for `lower`, `pmap`, an un-jitted "
    "`shard_map`, and a transformation of a jitted function that cannot be shared."
)


class Line(NamedTuple):
    """A line of the user's, and how many `times` it has compiled or traced the function `name`."""

    file: str
    number: int
    name: str
    times: int
    cause: str


class Findings(NamedTuple):
    """The compiles that were made and saved, and the lines that keep compiling or tracing."""

    made: int
    saved: dict[str, int]
    compiling: list[Line]
    tracing: list[Line]

    @classmethod
    def of_this_process(cls) -> "Findings":
        if "jax" not in sys.modules:  # Importing it now would be slow, and at exit it can fail.
            return cls(0, {}, [], [])
        from safetrain._compile.cache import CACHE
        from safetrain._compile.report import lines

        def line(record: "Record", times: int, cause: object) -> Line:
            return Line(*record.site[:3], times, str(cause))

        # One entry for each line. We know more of our own programs, and JAX's often follow them.
        records, compiling = lines.records(), dict[tuple[str, int], Line]()
        for each in sorted(records, key=lambda x: (x.site.is_ours, x.compiles), reverse=True):
            if each.keeps_compiling:
                unknown = lines.NO_CHANGE if each.site.is_ours else _OUTSIDE_THE_CACHE
                entry = line(each, each.compiles, each.change or unknown)
                compiling.setdefault(each.site[:2], entry)
        tracing = [
            line(each, each.traces, each.trace_change or "")
            for each in records
            if each.keeps_tracing and each.site[:2] not in compiling
        ]
        saved = dict(CACHE.saved)
        if state.read_from_disk:
            saved["programs read from disk"] = state.read_from_disk
        made = (state.compiles or sum(each.compiles for each in records)) - state.read_from_disk
        return cls(made, saved, list(compiling.values()), tracing)

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Findings":
        made, saved, compiling, tracing = fields
        return cls(made, saved, list(map(Line._make, compiling)), list(map(Line._make, tracing)))

    @classmethod
    def total(cls, parts: "list[Findings]") -> "Findings":
        """The sum of several processes', with the largest counts first."""
        saved = sum((collections.Counter(part.saved) for part in parts), collections.Counter[str]())
        return cls(
            sum(part.made for part in parts),
            dict(saved.most_common()),
            _added_up(line for part in parts for line in part.compiling),
            _added_up(line for part in parts for line in part.tracing),
        )


def _added_up(lines: Iterable[Line]) -> list[Line]:
    totals: dict[tuple[str, int, str], Line] = {}
    for line in lines:
        earlier = totals[line[:3]].times if line[:3] in totals else 0
        totals[line[:3]] = line._replace(times=earlier + line.times)
    return sorted(totals.values(), key=lambda line: -line.times)
