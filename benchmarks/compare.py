"""Which rows to set against each other, and how they compare."""

import math
import statistics

from benchmarks import checks, metrics, ratios
from benchmarks.metrics import Row, Run
from benchmarks.ratios import Ratio
from benchmarks.results import Results


def ratio(a: Row, b: Row, name: str = "time", *, may_pair: bool = True) -> Ratio | None:
    """Metric `name` of `a` over that of `b`. Runs that took turns are compared in pairs."""
    read = metrics.metric(name)[1]
    ours, theirs = ([run for run in row.runs_for(name) if read(run) is not None] for row in (a, b))
    heats = {run["heat"]: run for run in theirs if run["heat"] is not None and may_pair}
    pairs = [(run, heats[run["heat"]]) for run in ours if run["heat"] in heats]
    fewest = min(len(ours), len(theirs))
    if name != "time" or (fewest >= 3 > len(pairs)):
        return ratios.unpaired(list(map(read, ours)), list(map(read, theirs)))
    if len(pairs) >= 3:
        return ratios.paired([_in_turns(*pair) for pair in pairs])
    if pairs:
        return ratios.from_few([_in_turns(*pair) for pair in pairs])
    samples = ([t for run in runs for t in metrics.times(run)] for runs in (ours, theirs))
    found = ratios.unpaired(*samples)
    return found and ratios.from_few([found])


def _in_turns(a: Run, b: Run) -> Ratio:
    """Sample by sample, where they have as many."""
    x, y = metrics.times(a), metrics.times(b)
    if len(x) != len(y):
        return ratios.unpaired(x, y) or Ratio(math.nan)
    each = [p / q for p, q in zip(x, y, strict=True)]
    middle, mean = statistics.median(each), ratios.paired([Ratio(one) for one in each])
    return Ratio(middle, mean.low * middle / mean.middle, mean.high * middle / mean.middle)


def interval(found: Ratio) -> str:
    low, high = metrics.number(found.low), metrics.number(found.high)
    spread = "no interval" if math.isinf(found.high) else f"{low} to {high}"
    return f"{metrics.number(found.middle)}x ({spread})"


def verdict(speed: Ratio | None, short: bool = False) -> str:
    """Their time over ours, in words. The short form leaves out the interval."""
    if speed is None:
        return ""
    shown = speed if speed.middle >= 1 else speed.inverse
    text = f"{metrics.number(shown.middle)}x" if short else interval(shown)
    text += " faster" if speed.middle >= 1 else " slower"
    if speed.outcome in ("faster", "slower"):
        return text
    return speed.outcome if short else f"{speed.outcome}: {text}"


def disagreements(results: Results, table: list[Row]) -> list[Row]:
    """The rows whose results are not those of upstream's reference in their setting."""
    expected: dict[str, Run] = {}
    wrong = []
    for row in sorted(table, key=lambda row: (bool(row.python), row.variant != "well")):
        case = results["cases"][row.case]
        runs = [run for run in row.runs if "check" in run and "invalid" not in run]
        if row.variant in case["unchecked"] or not runs:
            continue
        on_gpu = results["environment"]["platform"] == "gpu"
        tolerance = max(case["tolerance"], checks.TF32_TOLERANCE * on_gpu)
        first = expected.setdefault(row.setting, runs[0])
        if not all(checks.agree(run, first, tolerance) for run in runs):
            wrong.append(row)
    return wrong


def contenders(results: Results, table: list[Row], setting: str, ours: bool) -> list[Row]:
    """One side's variants that finished, with the right result."""
    wrong = disagreements(results, table)
    return [
        row
        for row in table
        if (row.setting, row.python, row.is_ours) == (setting, "", ours)
        and row.variant not in results["cases"][row.case]["unchecked"]
        and not row.trouble
        and row not in wrong
    ]


def best(rows: list[Row], name: str = "time") -> Row | None:
    return min(
        (row for row in rows if row.values(name)),
        key=lambda row: row.value(name) or 0,
        default=None,
    )


def expert(results: Results, table: list[Row], setting: str, name: str = "time") -> Row | None:
    """Upstream's best by metric `name`. None unless all its forms finished, lest one be better."""
    for row in table[:1]:
        case = results["cases"][row.case]
        for variant in case["variants"]:
            if variant.startswith("safetrain") or variant in case["unchecked"]:
                continue
            found = metrics.find(table, setting, variant)
            is_due = setting in case["only"].get(variant, [setting])
            is_invalid = found is not None and "invalid" in found.runs[0]
            if (
                is_due
                and not is_invalid
                and not (found and found.values(name) and not found.trouble)
            ):
                return None
    return best(contenders(results, table, setting, ours=False), name)
