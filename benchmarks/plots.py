"""One picture for each case."""

import textwrap
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from benchmarks import metrics
from benchmarks.metrics import Row
from benchmarks.results import Results

_COLOURS = {
    "common": "#D55E00",
    "well": "#0072B2",
    "scan": "#56B4E9",
    "split": "#56B4E9",
    "safetrain_well": "#6b3fa0",
    "safetrain": "#009E73",
    "safetrain_remat": "#6b3fa0",
}


def draw(results: Results, name: str, path: Path) -> bool:
    """Draw case `name`, unless it has nothing to show."""
    case, platform = results["cases"][name], results["environment"]["platform"]
    rows = [row for row in metrics.rows(results, name) if row.values("time") or row.values("first")]
    if not rows:
        return False
    figure = Figure(layout="constrained")
    if case["plot"][0] == "rss":
        _over_steps(figure, rows, case["unit"], ["rss", "device"] if platform == "gpu" else ["rss"])
    elif all(row.setting.isdigit() for row in rows):
        _over_settings(figure, rows, case)
    else:
        _bars(figure, rows, case)
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        handles.update(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(
        handles.values(),
        handles,
        loc="outside lower center",
        frameon=False,
        fontsize=9,
        ncols=1 + (len(handles) > 3),
    )
    title = f"{case['title']} ({platform.upper()}: {results['environment']['device']})"
    figure.suptitle(textwrap.fill(title, int(figure.get_figwidth() * 11)), fontsize=11)
    figure.savefig(path, dpi=90)
    return True


def draw_opening(results: Results, name: str, path: Path) -> None:
    """Case `name`'s memory as it is commonly written, with safetrain and without."""
    figure = Figure((7, 2.6), layout="constrained")
    axes, table = figure.add_subplot(), metrics.rows(results, name)
    for row in (row for row in table if row.variant in ("common", "safetrain") and not row.python):
        run = row.runs_for("kept")[0]
        host, device = dict(metrics.series(run, "rss")), dict(metrics.series(run, "device"))
        used = [(host[step] + device.get(step, 0)) / 2**20 for step in host]
        steps, added = list(host), [each - used[0] for each in used]
        colour = _COLOURS[row.variant]
        axes.plot(steps, added, linewidth=2.5, color=colour)
        axes.annotate(f"  {row.label}", (steps[-1], added[-1]), color=colour, va="center")
    case, env = results["cases"][name], results["environment"]
    axes.set_title(f"{case['title']} ({env['platform'].upper()}: {env['device']})", fontsize=10)
    axes.set(xlabel=f"{case['unit']}s".capitalize(), ylabel="Memory added (MiB)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100, bbox_inches="tight")


def _style(row: Row) -> dict[str, Any]:
    return {"color": _COLOURS.get(row.variant, "#777777"), "label": row.label}


def _over_steps(figure: Figure, rows: list[Row], unit: str, readings: list[str]) -> None:
    panels = [(s, r) for s in dict.fromkeys(row.setting for row in rows) for r in readings]
    across = min(len(panels), 3 if len(readings) == 1 else 2)
    down = -(-len(panels) // across)
    figure.set_size_inches(max(8, 3.6 * across), 1.4 + 2.8 * down)
    for i, (setting, reading) in enumerate(panels):
        axes = figure.add_subplot(down, across, i + 1)
        for row in rows:
            runs = row.runs_for("rss_slope")[:1]
            points = [point for run in runs for point in metrics.series(run, reading)]
            if row.setting == setting and points:
                steps = [step for step, _ in points]
                growth = [(value - points[0][1]) / 2**20 for _, value in points]
                # Ours is dashed and on top, since flat lines coincide.
                dashes = ":" if row.python else "--" if row.variant == "safetrain" else "-"
                width, alpha = (5, 0.35) if row.variant == "well" else (2.2, 1)
                axes.plot(steps, growth, dashes, linewidth=width, alpha=alpha, **_style(row))
                if row.trouble:
                    axes.plot(steps[-1], growth[-1], "x", color="black")
                    axes.annotate(f"  {row.runs[0]['status']}", (steps[-1], growth[-1]), va="top")
        what = "Host memory" if reading == "rss" else "GPU memory"
        axes.set(title=setting, xlabel=f"{unit}s".capitalize(), ylabel=f"{what} added (MiB)")
        top = max(axes.get_ylim()[1], 16)  # So that a few pages of noise do not look like a leak.
        axes.set_ylim(min(axes.get_ylim()[0], -top / 20), top)
        common = metrics.find(rows, setting, "common")
        if common and (samples := common.runs[0]["samples"])[1:] and not common.trouble:
            axes.set_xlim(0, 1.05 * samples[-1]["step"])  # Faster variants run for longer.
        axes.locator_params(axis="x", nbins=5)


def _over_settings(figure: Figure, rows: list[Row], case: dict[str, Any]) -> None:
    figure.set_size_inches(10, 4.4)
    for i, name in enumerate(case["plot"]):
        axes, (heading, _, show) = (
            figure.add_subplot(1, len(case["plot"]), i + 1),
            metrics.metric(name),
        )
        for label in dict.fromkeys(row.label for row in rows):
            line = [row for row in rows if row.label == label and row.value(name)]
            if line:
                points = [int(row.setting) for row in line], [row.value(name) for row in line]
                axes.loglog(*points, "o-", **_style(line[0]))
        ticks = [int(setting) for setting in case["settings"]]
        axes.set(title=heading.format(unit=case["unit"]), xlabel="Steps in each level")
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _, show=show: show(value)))
        axes.xaxis.set_minor_formatter(NullFormatter())


def _bars(figure: Figure, rows: list[Row], case: dict[str, Any]) -> None:
    settings = list(dict.fromkeys(row.setting for row in rows))
    places = [i + 0.8 * settings.index(row.setting) for i, row in enumerate(rows)]
    figure.set_size_inches(10, 2 + places[-1] * (0.3 if len(rows) < 30 else 0.12))
    for i, name in enumerate(case["plot"]):
        axes, (heading, _, show) = (
            figure.add_subplot(1, len(case["plot"]), i + 1),
            metrics.metric(name),
        )
        values = [max(row.value(name) or 0, 0) for row in rows]
        for row, place, value in zip(rows, places, values, strict=True):
            # Each setting has its own scale, since their figures can be orders apart.
            longest = max(v for r, v in zip(rows, values, strict=True) if r.setting == row.setting)
            bar = axes.barh(
                place, value / (longest or 1), hatch="//" * bool(row.python), **_style(row)
            )
            text = show(value) if row.values(name) else (row.trouble or "n/a").partition(":")[0]
            axes.bar_label(
                bar,
                [text],
                padding=3,
                color=_style(row)["color"],
                fontsize=9 if len(rows) < 30 else 7,
            )
        middles = [
            sum(group := [p for r, p in zip(rows, places, strict=True) if r.setting == s])
            / len(group)
            for s in settings
        ]
        axes.set_yticks(middles, settings if i == 0 else [""] * len(settings))
        axes.set(title=heading.format(unit=case["unit"]), xticks=[], xlim=(0, 1.3))
        axes.tick_params(length=0)
        axes.spines["bottom"].set_visible(False)
        axes.invert_yaxis()
