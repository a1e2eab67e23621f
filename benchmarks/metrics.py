"""From raw samples to figures, one row of them for each variant."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.results import Results
from benchmarks.spec import PEAK_METRICS

Run = dict[str, Any]


def series(run: Run, name: str) -> list[tuple[int, float]]:
    """A reading by step. RSS is held level where the worker itself made it drop, to settle it."""
    points = [(s["step"], s[name]) for s in run["samples"] if s.get(name) is not None]
    settled = run.get("settled_first", {}).get("step", math.inf) if name == "rss" else math.inf
    before, after = [p for p in points if p[0] <= settled], [p for p in points if p[0] > settled]
    return before + [(step, value - after[0][1] + before[-1][1]) for step, value in after]


def times(run: Run) -> list[float]:
    return [seconds for _, seconds in series(run, "seconds")]


def _slope(name: str) -> Callable[[Run], Any]:
    def slope(run: Run) -> float | None:
        points = series(run, name)
        return (
            statistics.linear_regression(*zip(*points, strict=True)).slope if points[1:] else None
        )

    return slope


def _growth(name: str, per_step: bool = False) -> Callable[[Run], Any]:
    def growth(run: Run) -> float | None:
        points = series(run, name)
        if not points[1:]:
            return None
        return (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0] if per_step else 1)

    return growth


def _highest(name: str) -> Callable[[Run], Any]:
    return lambda run: max((value for _, value in series(run, name)), default=None)


def _above_baseline(name: str) -> Callable[[Run], Any]:
    return lambda run: max(run[name] - run["baseline"]["rss"], 0) if name in run else None


def _array_peak(run: Run) -> float | None:
    """The most memory added where the arrays live: on the GPU if there is one, else on the host."""
    if (peak := _highest("device_peak")(run)) is not None:
        return peak - run["baseline"]["device"]
    return _above_baseline("peak_rss")(run)


def _kept(run: Run) -> float | None:
    """What each step leaves behind, on the host and on a GPU. A run that died has only slopes."""
    if "settled_last" not in run:
        host = _slope("rss")(run)
        return None if host is None else host + (_slope("device")(run) or 0)
    first, last = run["settled_first"], run["settled_last"]
    return (last["bytes"] - first["bytes"]) / (last["step"] - first["step"])


def _kept_in_all(run: Run) -> float | None:
    """The same for all the steps that it was measured over."""
    if (each := _kept(run)) is None:
        return None
    if "settled_last" not in run:
        return each * (run["samples"][-1]["step"] - run["samples"][0]["step"])
    return run["settled_last"]["bytes"] - run["settled_first"]["bytes"]


def _all_compiles(run: Run) -> float | None:
    highest = _highest("compiles")(run)
    return None if highest is None else highest - run["baseline"]["compiles"]


def seconds(value: float) -> str:
    length = abs(value)  # A difference can be negative.
    unit, scale = ("s", 1) if length >= 1 else ("ms", 1e3) if length >= 1e-3 else ("µs", 1e6)
    return f"{number(value * scale)} {unit}"


def size(value: float) -> str:
    power = min(int(math.log(max(abs(value), 1), 1024)), 3)
    value = value / 1024**power if power else round(value)
    return f"{number(value)} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


METRICS: dict[str, tuple[str, Callable[[Run], Any], Callable[[float], str]]] = {
    "time": (
        "Time / {unit}",
        lambda r: statistics.median(t) if (t := times(r)) else None,
        seconds,
    ),
    "first": ("First call", lambda run: run.get("first_seconds"), seconds),
    "compile": ("Compile time", lambda run: run.get("first_seconds"), seconds),
    "xla": ("In XLA's compiler", lambda run: run.get("compile_seconds"), seconds),
    "first_peak": ("First call's RSS", _above_baseline("first_peak_rss"), size),
    "compile_peak": ("RSS to compile", _above_baseline("first_peak_rss"), size),
    "peak": ("Peak RSS added", _above_baseline("peak_rss"), size),
    "array_peak": ("Peak memory added", _array_peak, size),
    "compiles": ("Compiles / {unit}", _growth("compiles", per_step=True), number),
    "all_compiles": ("Compiles in all", _all_compiles, number),
    "rss_slope": ("RSS / {unit}", _slope("rss"), size),
    "kept": ("Memory kept / {unit}", _kept, size),
    "kept_in_all": ("Memory kept", _kept_in_all, size),
    "rss_growth": ("RSS growth", _growth("rss"), size),
    "live_slope": ("Live arrays / {unit}", _slope("live"), size),
    "live_growth": ("Live arrays' growth", _growth("live"), size),
    "device_peak": ("GPU peak", _highest("device_peak"), size),
    "device_slope": ("GPU / {unit}", _slope("device"), size),
    "nvml": ("Whole card (NVML)", _highest("nvml"), size),
}
_OF_MEMORY = PEAK_METRICS | {"kept", "kept_in_all", "rss_slope", "rss_growth"}


def metric(name: str) -> tuple[str, Callable[[Run], Any], Callable[[float], str]]:
    """A metric's heading, reader and formatter. Any other name is one of a case's extras."""
    heading, in_bytes = name.removesuffix(" bytes"), name.endswith(" bytes")
    extra = heading, lambda run: run.get("extras", {}).get(name), size if in_bytes else number
    return METRICS.get(name, extra)


@dataclasses.dataclass
class Row:
    """The repeats of one variant in one setting."""

    case: str
    setting: str
    variant: str
    python: str
    label: str
    runs: list[Run]

    @property
    def trouble(self) -> str | None:
        """How the first run that did not finish ended, or why the figures mean nothing."""
        for run in self.runs:
            if run["status"] == "skipped":
                return f"skipped: {run['detail']}"
            if run["status"] != "ok":
                where = f"at step {run['step']:,}" if run["step"] else "before step 1"
                return f"{run['status']} {where} ({run['detail']})"
            if "invalid" in run:
                return f"invalid: {run['invalid']}"
        return None

    @property
    def is_ours(self) -> bool:
        return self.variant.startswith("safetrain")

    @property
    def note(self) -> str | None:
        return self.runs[0].get("extras", {}).get("note")

    def runs_for(self, name: str) -> list[Run]:
        """Those in which metric `name` means something."""
        other = "time" if name in _OF_MEMORY else "memory"
        return [run for run in self.runs if run["measures"] != other and "invalid" not in run]

    def values(self, name: str) -> list[float]:
        found = map(metric(name)[1], self.runs_for(name))
        return [value for value in found if value is not None]

    def value(self, name: str) -> float | None:
        return statistics.median(values) if (values := self.values(name)) else None


def rows(results: Results, name: str) -> list[Row]:
    case, found = results["cases"][name], []
    for setting in case["settings"]:
        for python in [*results["other_environments"], ""]:
            for variant, label in case["variants"].items():
                key = name, setting, variant, python
                runs = [
                    run
                    for run in results["runs"]
                    if (run["case"], run["setting"], run["variant"], run["python"]) == key
                ]
                if runs:
                    found.append(Row(*key, f"{label}, on {python}" if python else label, runs))
    return found


def find(table: list[Row], setting: str, variant: str) -> Row | None:
    return next(
        (r for r in table if (r.setting, r.variant, r.python) == (setting, variant, "")), None
    )
