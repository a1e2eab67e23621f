"""Fill the README and the docs from the committed results: `python -m benchmarks.docs`.

What stands between `<!-- results: NAME -->` and `<!-- end -->` is replaced by the function of that
name below. Each folder under docs/results is one run, and a GPU's come first.
"""

import re
from collections.abc import Callable
from pathlib import Path

from benchmarks import metrics, plots, report, summary, targets
from benchmarks import results as store
from benchmarks.cases import NAMES

ROOT = Path(__file__).parent.parent
Saved = dict[str, store.Results]
_OPENING_CASE = "radam_digits"


def _saved() -> Saved:
    found = {p.parent.name: store.load(p) for p in sorted(ROOT.glob("docs/results/*/results.json"))}
    return dict(sorted(found.items(), key=lambda item: not _is_gpu(item[1])))


def _is_gpu(results: store.Results) -> bool:
    return bool(results["environment"]["platform"] == "gpu")


def _having(saved: Saved, name: str) -> Saved:
    return {k: v for k, v in saved.items() if name in v["cases"] and metrics.rows(v, name)}


def _device(results: store.Results) -> str:
    env = results["environment"]
    return f"**{env['platform'].upper()}: {env['device']}**"


def opening(saved: Saved) -> list[str]:
    """The README's plot."""
    folder = next(iter(_having(saved, _OPENING_CASE)))
    return [f"![Memory over training steps, before and after](docs/results/{folder}/opening.png)"]


def gains(saved: Saved) -> list[str]:
    """The README's table."""
    return _headline(saved, summary.against_common)


def summaries(saved: Saved) -> list[str]:
    """The comparison with hand-tuned upstream code."""
    return _headline(saved, summary.against_expert)


def _headline(saved: Saved, table: Callable[[list[summary.Line]], report.Grid]) -> list[str]:
    parts = []
    for results in saved.values():
        if lines := summary.lines(results):
            parts += [report.markdown(table(lines)), report.heading(results)]
    return parts + ["**GPU figures have not been measured.**"] * (
        not any(map(_is_gpu, saved.values()))
    )


def tables(saved: Saved) -> list[str]:
    parts = [
        "\n".join(
            f"- [{folder}](results/{folder}/results.json). {report.heading(results)}"
            for folder, results in saved.items()
        )
    ]
    for name in NAMES:
        found = _having(saved, name)
        parts.append(f"## {name}")
        for folder, results in found.items():
            title = results["cases"][name]["title"]
            parts += [f"{title}. {_device(results)}", report.case_markdown(results, name)]
            parts.append(f"![{title}](results/{folder}/{name}.png)")
        parts += ["Not measured."] * (not found)
    return parts


def outcomes(saved: Saved) -> list[str]:
    """Every target."""
    return [part for x in saved.values() for part in (_device(x), report.markdown(targets.grid(x)))]


_FILLERS = {fill.__name__: fill for fill in (opening, gains, summaries, tables, outcomes)}


def filled(text: str) -> str:
    def fill(match: re.Match[str]) -> str:
        parts = _FILLERS[match[1]](_saved())
        return "\n\n".join([f"<!-- results: {match[1]} -->", *parts, "<!-- end -->"])

    return re.sub(r"<!-- results: (\w+) -->.*?<!-- end -->", fill, text, flags=re.DOTALL)


def main() -> None:
    saved = _saved()
    for folder, results in saved.items():
        for name in results["cases"]:
            plots.draw(results, name, ROOT / "docs" / "results" / folder / f"{name}.png")
    folder, results = next(iter(_having(saved, _OPENING_CASE).items()))
    plots.draw_opening(results, _OPENING_CASE, ROOT / "docs" / "results" / folder / "opening.png")
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
