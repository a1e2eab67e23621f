"""Each case's targets, beside what was measured."""

import math
from typing import Any

from benchmarks import compare, metrics
from benchmarks.results import Results


def grid(results: Results) -> list[list[str]]:
    found = [["Case", "Target", "Measured", "Outcome"]]
    for name, case in results["cases"].items():
        table = metrics.rows(results, name)
        for target in case["targets"] if table else ():
            judged = _judge(results, target, table) or ("n/a", "not measured")
            found.append([name, target["text"], *judged])
    return found


def _judge(
    results: Results, target: dict[str, Any], table: list[metrics.Row]
) -> tuple[str, str] | None:
    name, bound = target["metric"], target["at_most"]
    contenders = compare.contenders(results, table, target["setting"], ours=True)
    ours = metrics.find(contenders, target["setting"], target["variant"])
    if ours is None or (value := ours.value(name)) is None:
        return None
    setting, _, variant = (target["versus"] or "").rpartition(":")
    setting = setting or target["setting"]
    theirs = metrics.find(table, setting, variant)
    if variant == "expert":
        theirs = compare.expert(results, table, setting, name)
    if target["difference"]:
        if theirs is None or theirs.trouble or (other := theirs.value(name)) is None:
            return None
        value -= other
    if target["versus"] is None or target["difference"]:
        return metrics.metric(name)[2](value), "met" if value <= bound else "**missed**"
    found = theirs and compare.ratio(ours, theirs, name)
    if not found:
        return None
    outcome = "met" if found.middle <= bound else "**missed**"
    if found.low <= bound <= found.high and not math.isinf(found.high):
        outcome = "inconclusive"
    is_stated_as_a_gain = bound < 1 and found.middle > 0
    return compare.interval(found.inverse if is_stated_as_a_gain else found), outcome
