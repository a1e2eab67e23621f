"""Tables, from results alone."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import compare, metrics, plots, summary, targets
from benchmarks.results import Results

Grid = list[list[str]]
WIDTH = 100
_ABOUT_QUICK = (
    "Upstream is written the common way here, and safetrain changes one import, call or flag. "
    "For the comparison with hand-tuned upstream code, read docs/comparison.md or run without "
    "--quick."
)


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
    wrong = compare.disagreements(results, table)
    headings = [metrics.metric(column)[0].format(unit=case["unit"]) for column in columns]
    grid = [["Setting", "Variant", *headings, "safetrain is", "Used well, it is", "Note"]]
    ours = {s: compare.contenders(results, table, s, ours=True) for s in case["settings"]}
    for row in table:
        values = [(metrics.metric(column)[2], row.value(column)) for column in columns]
        drop_in = metrics.find(ours[row.setting], row.setting, "safetrain")
        fastest = compare.best(ours[row.setting])
        is_compared = "time" in columns and row not in wrong and not row.is_ours
        speeds = [
            compare.ratio(row, other) if other and is_compared else None
            for other in (drop_in, None if fastest is drop_in else fastest)
        ]
        if results["quick"]:
            speeds = [None if x and x.outcome == "inconclusive" else x for x in speeds]
        verdicts = map(compare.verdict, speeds)
        notes = [row.trouble, "RESULT DIFFERS" * (row in wrong), row.note]
        cells = ["n/a" if value is None else show(value) for show, value in values]
        grid.append([row.setting, row.label, *cells, *verdicts, "; ".join(filter(None, notes))])
    used = [i for i in range(len(grid[0])) if any(line[i] for line in grid[1:])]
    return [[line[i] for i in used] for line in grid]


def caveat(results: Results, name: str) -> str:
    """What a reader must know about how case `name` was run, if anything."""
    runs = [run for run in results["runs"] if run["case"] == name]
    if (most := max((run["at_once"] for run in runs), default=1)) > 1:
        return f"Up to {most} workers shared the machine, so these times are rough."
    if "time" in results["cases"][name]["columns"] and not any(run["repeat"] for run in runs):
        return "Each variant was timed in one process."
    return ""


def case_markdown(results: Results, name: str) -> str:
    return f"{markdown(case_table(results, name))}\n\n{caveat(results, name)}".strip()


def _summary(results: Results) -> list[Grid | str]:
    """The headline tables, and sentences. A quick run shows only what its samples settle."""
    lines = summary.lines(results)
    if not results["quick"]:
        return [summary.against_common(lines), summary.against_expert(lines)] if lines else []
    parts: list[Grid | str] = []
    if decided := [line for line in lines if line.is_decided]:
        parts += [summary.against_common(decided), _ABOUT_QUICK]
    if left_out := [line.program for line in lines if not line.is_decided]:
        parts.append(f"Left out, because this run could not settle it: {'; '.join(left_out)}.")
    return parts


def problems(results: Results) -> list[str]:
    """What makes a run untrustworthy. Upstream running out of memory is a result, not a problem."""
    found = []
    for name in results["cases"]:
        table = metrics.rows(results, name)
        for row in table:
            failed = any(run["status"] == "failed" for run in row.runs) and not row.python
            is_skipped = all(run["status"] == "skipped" for run in row.runs)
            if failed or (row.trouble and row.is_ours and not is_skipped):
                found.append(f"{name} {row.setting} {row.variant}: {row.trouble}")
        found += [
            f"{name} {row.setting} {row.variant} computed something else"
            for row in compare.disagreements(results, table)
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
    parts = ["# safetrain against upstream", heading(results)]
    parts += [part if isinstance(part, str) else markdown(part) for part in _summary(results)]
    parts.append(
        "Figures are medians over fresh processes, after warm-up. Ratios carry a 95% interval. One "
        "that includes 1 is a tie if it rules out a difference of 10%, and is otherwise "
        f"{'left out' if results['quick'] else 'inconclusive'}. "
        "Variants computed the same thing unless a note says so."
    )
    for name in _measured(results):
        parts += [f"## {name}", results["cases"][name]["title"], case_markdown(results, name)]
        if plots.draw(results, name, folder / f"{name}.png"):
            parts.append(f"![{name}]({name}.png)")
    if not results["quick"]:
        parts += ["## Targets", markdown(targets.grid(results))]
    (folder / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return folder / "report.md"


def show_cases(results: Results, console: Console) -> None:
    for name in _measured(results):
        table = _table(case_table(results, name), box.SIMPLE_HEAD)
        table.title, table.caption = results["cases"][name]["title"], caveat(results, name)
        console.print(table)


def show_summary(results: Results, console: Console) -> None:
    for part in _summary(results):
        console.print()
        shown = part if isinstance(part, str) else _table(part, None)
        console.print(shown, width=min(console.width, WIDTH))


def _table(grid: Grid, lines: box.Box | None) -> Table:
    table = Table(*grid[0], box=lines, title_justify="left", pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for line in grid[1:]:
        table.add_row(*line)
    return table


def comparison(old: Results, new: Results) -> str:
    """Rows are matched by their labels, since a variant's name can come to mean another form."""
    grid = [
        ["Case", "Variant", "Old time", "New time", "New is", "Old RSS / step", "New RSS / step"]
    ]
    for name in filter(old["cases"].__contains__, _measured(new)):
        before = {(r.setting, r.label): r for r in metrics.rows(old, name)}
        for row in metrics.rows(new, name):
            if pair := before.get((row.setting, row.label)):
                times, slopes = (
                    [
                        "n/a" if (v := r.value(m)) is None else metrics.metric(m)[2](v)
                        for r in (pair, row)
                    ]
                    for m in ("time", "rss_slope")
                )
                speed = compare.ratio(pair, row, may_pair=False)
                verdict = row.trouble or compare.verdict(speed)
                grid.append([f"{name} {row.setting}".strip(), row.label, *times, verdict, *slopes])
    sizes = [
        (r["quick"], r["environment"]["platform"], r["environment"]["device_bytes"])
        for r in (old, new)
    ]
    warning = "The runs used different workload sizes, so their times do not compare.\n\n"
    warning *= sizes[0] != sizes[1]
    changed = [n for n in _measured(new) if old["cases"].get(n, new["cases"][n]) != new["cases"][n]]
    if changed:
        warning += (
            f"These cases changed between the runs, so may not compare: {', '.join(changed)}.\n\n"
        )
    return f"Old: {heading(old)}\n\nNew: {heading(new)}\n\n{warning}{markdown(grid)}"
