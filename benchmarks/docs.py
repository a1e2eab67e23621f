"""Fill the docs from the committed results: `python -m benchmarks.docs`.

What stands between `<!-- results: NAME -->` and `<!-- end -->` is replaced. NAME is a case, or
`heading` or `targets`. Each folder under docs/results gives one table and plot, if it has the case.
"""

import re
from pathlib import Path

from benchmarks import metrics, plots, report
from benchmarks import results as store

DOCS = Path(__file__).parent.parent / "docs"


def _saved() -> dict[str, store.Results]:
    return {
        path.parent.name: store.load(path) for path in sorted(DOCS.glob("results/*/results.json"))
    }


def _has(results: store.Results, name: str) -> bool:
    return name in results["cases"] and bool(metrics.rows(results, name))


def filled(text: str) -> str:
    saved = _saved()

    def fill(match: re.Match[str]) -> str:
        name, parts = match[1], []
        covered = {x["environment"]["platform"] for x in saved.values() if _has(x, name)}
        for folder, results in saved.items():
            env = results["environment"]
            if env["platform"] in covered and not _has(results, name):
                continue
            if len(saved) > 1 and name != "heading":
                parts.append(f"**{env['platform'].upper()}: {env['device']}**")
            if name == "heading":
                parts.append(report.heading(results))
            elif name == "targets":
                parts.append(report.markdown(report.target_table(results)))
            elif _has(results, name):
                parts.append(report.case_markdown(results, name))
                parts.append(f"![{results['cases'][name]['title']}](results/{folder}/{name}.png)")
            else:
                parts.append("Not measured.")
        return "\n\n".join([f"<!-- results: {name} -->", *parts, "<!-- end -->"])

    return re.sub(r"<!-- results: (\w+) -->.*?<!-- end -->", fill, text, flags=re.DOTALL)


def main() -> None:
    for folder, results in _saved().items():
        for name in results["cases"]:
            plots.draw(results, name, DOCS / "results" / folder / f"{name}.png")
    for page in DOCS.glob("*.md"):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
