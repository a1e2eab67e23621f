"""Tables, from results alone."""

import math
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import metrics, plots
from benchmarks.results import Results

Grid = list[list[str]]


def heading(results: Results) -> str:
    env = results["environment"]
    versions = ", ".join(f"{name} {version}" for name, version in env["versions"].items())
    host = f"{env['cores']} cores, {metrics.size(env['host_bytes'])} of RAM"
    sizes = "quick" if results["quick"] else "full"
    return (
        f"Device: {env['platform'].upper()} ({env['device']}; {host}). "
        f"{sizes.capitalize()} sizes, {results['date']}. Versions: {versions}."
    )


def case_table(results: Results, name: str) -> Grid:
    case, table = results["cases"][name], metrics.rows(results, name)
    columns = list(case["columns"])
    if results["environment"]["platform"] == "gpu":
        columns += ["device_peak", "device_slope"]
        columns += ["nvml"] * any(row.values("nvml") for row in table)
    wrong = metrics.disagreements(case, table)
    headings = [metrics.metric(column)[0].format(unit=case["unit"]) for column in columns]
    grid = [["Setting", "Variant", *headings, "safetrain is", "Note"]]
    for row in table:
        values = [(metrics.metric(column)[2], row.value(column)) for column in columns]
        ours, verdict = metrics.find(table, row.setting, "safetrain"), ""
        comparable = "time" in columns and row not in wrong
        if ours and comparable and not row.variant.startswith("safetrain"):
            verdict = metrics.verdict(ours.repeats("time"), row.repeats("time"))
        notes = [
            row.trouble,
            "RESULT DIFFERS" * (row in wrong),
            row.runs[0].get("extras", {}).get("note"),
        ]
        cells = ["n/a" if value is None else show(value) for show, value in values]
        grid.append([row.setting, row.label, *cells, verdict, "; ".join(filter(None, notes))])
    used = [i for i in range(len(grid[0])) if any(line[i] for line in grid[1:])]
    return [[line[i] for i in used] for line in grid]


def caveat(results: Results, name: str) -> str:
    """What a reader must know about how case `name` was run, if anything."""
    runs = [run for run in results["runs"] if run["case"] == name]
    if (most := max((run.get("at_once", 1) for run in runs), default=1)) > 1:
        return f"Up to {most} workers shared the machine, so these times are rough."
    if "time" in results["cases"][name]["columns"] and not any(run["repeat"] for run in runs):
        return "Each variant ran once, so the intervals miss the noise between processes."
    return ""


def case_markdown(results: Results, name: str) -> str:
    return f"{markdown(case_table(results, name))}\n\n{caveat(results, name)}".strip()


def target_table(results: Results) -> Grid:
    grid = [["Case", "Target", "Measured", "Outcome"]]
    for name, case in results["cases"].items():
        table = metrics.rows(results, name)
        for target in case["targets"] if table else ():
            grid.append([name, target["text"], *_judge(target, table)])
    return grid


def _judge(target: dict[str, Any], table: list[metrics.Row]) -> tuple[str, str]:
    name, bound = target["metric"], target["at_most"]
    ours = metrics.find(table, target["setting"], target["variant"])
    value = ours.value(name) if ours and not ours.trouble else None
    if ours is None or value is None:
        return "n/a", "not measured"
    setting, _, variant = (target["versus"] or "").rpartition(":")
    theirs = metrics.find(table, setting or target["setting"], variant)
    if target.get("difference"):
        if theirs is None or theirs.trouble or (other := theirs.value(name)) is None:
            return "n/a", "not measured"
        value -= other
    if target["versus"] is None or target.get("difference"):
        return metrics.metric(name)[2](value), "met" if value <= bound else "**missed**"
    found = theirs and metrics.ratio(ours.repeats(name), theirs.repeats(name))
    if not found:
        return "n/a", "not measured"
    middle, low, high = found
    outcome = "met" if middle <= bound else "**missed**"
    if low <= bound <= high and not math.isinf(high):
        outcome = "within noise of it"
    if bound < 1 and middle > 0:  # Stated as "so many times better".
        return metrics.interval(*metrics.inverse(*found)), outcome
    return metrics.interval(*found), outcome


def problems(results: Results) -> list[str]:
    """What makes a run untrustworthy. Upstream running out of memory is a result, not a problem."""
    found = []
    for name, case in results["cases"].items():
        table = metrics.rows(results, name)
        for row in table:
            failed = any(run["status"] == "failed" for run in row.runs) and not row.python
            if failed or (row.trouble and row.variant.startswith("safetrain")):
                found.append(f"{name} {row.setting} {row.variant}: {row.trouble}")
        found += [
            f"{name} {row.setting} {row.variant} computed something else"
            for row in metrics.disagreements(case, table)
        ]
    return found


def markdown(grid: Grid) -> str:
    lines = [grid[0], ["---"] * len(grid[0]), *grid[1:]]
    return "\n".join("| " + " | ".join(c.replace("|", "/") for c in line) + " |" for line in lines)


def _measured(results: Results) -> list[str]:
    return [name for name in results["cases"] if metrics.rows(results, name)]


def write(results: Results, folder: Path) -> Path:
    """Write `report.md` and a plot for each case."""
    folder.mkdir(parents=True, exist_ok=True)
    parts = [
        "# safetrain against upstream",
        heading(results),
        "Figures are medians over fresh processes, after warm-up. Ratios carry a 95% interval, "
        "and one that includes 1 is a tie. Variants computed the same thing unless a note says so.",
    ]
    for name in _measured(results):
        parts += [f"## {name}", results["cases"][name]["title"], case_markdown(results, name)]
        if plots.draw(results, name, folder / f"{name}.png"):
            parts.append(f"![{name}]({name}.png)")
    if not results["quick"]:
        parts += ["## Targets", markdown(target_table(results))]
    (folder / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return folder / "report.md"


def show(results: Results, console: Console) -> None:
    for name in _measured(results):
        head, *lines = case_table(results, name)
        table = Table(
            *head, title=results["cases"][name]["title"], box=box.SIMPLE_HEAD, title_justify="left"
        )
        table.caption = caveat(results, name)
        for column in table.columns:
            column.overflow = "fold"
        for line in lines:
            table.add_row(*line)
        console.print(table)


def comparison(old: Results, new: Results) -> str:
    grid = [
        ["Case", "Variant", "Old time", "New time", "New is", "Old RSS / step", "New RSS / step"]
    ]
    for name in filter(old["cases"].__contains__, _measured(new)):
        before = {(r.setting, r.variant, r.python): r for r in metrics.rows(old, name)}
        for row in metrics.rows(new, name):
            if pair := before.get((row.setting, row.variant, row.python)):
                times, slopes = (
                    [
                        "n/a" if (v := r.value(m)) is None else metrics.metric(m)[2](v)
                        for r in (pair, row)
                    ]
                    for m in ("time", "rss_slope")
                )
                verdict = row.trouble or metrics.verdict(row.repeats("time"), pair.repeats("time"))
                grid.append([f"{name} {row.setting}".strip(), row.label, *times, verdict, *slopes])
    sizes = [
        (r["quick"], r["environment"]["platform"], r["environment"]["device_bytes"])
        for r in (old, new)
    ]
    warning = "The runs used different workload sizes, so their times do not compare.\n\n"
    warning *= sizes[0] != sizes[1]
    return f"Old: {heading(old)}\n\nNew: {heading(new)}\n\n{warning}{markdown(grid)}"
