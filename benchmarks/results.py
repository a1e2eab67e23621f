"""`results.json`.

Format 1 is `{format, date, quick, environment, other_environments, cases, runs}`. `cases` holds
each case's declaration, so a file can be reported on without the code that made it. A run has
`case`, `setting`, `variant`, `python` (a key of `other_environments`, or ""), `repeat`, `status`,
`at_once` (how many workers could run side by side), `took` and its raw `samples`, in bytes and
seconds.
"""

import json
import os
from pathlib import Path
from typing import Any

FORMAT = 1
Results = dict[str, Any]


class UsageError(Exception):
    """A problem that the user can put right. It is shown without a traceback."""


def load(path: Path) -> Results:
    path = path / "results.json" if path.is_dir() else path
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
        version = results["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a results file ({error}).") from None
    if version != FORMAT:
        raise UsageError(f"{path} has format {version}; this suite reads {FORMAT}. Upgrade it.")
    return results


def save(results: Results, folder: Path) -> None:
    """Replace the file in one step, so that an interruption cannot damage it."""
    head = json.dumps({**results, "runs": None}, indent=1)
    runs = ",\n".join(json.dumps(run, separators=(",", ":")) for run in results["runs"])
    temporary = folder / "results.json.part"
    temporary.write_text(head.replace('"runs": null', f'"runs": [\n{runs}\n]') + "\n", "utf-8")
    os.replace(temporary, folder / "results.json")


def add(results: Results, run: dict[str, Any], folder: Path) -> None:
    """Save `run`, in place of an earlier try at the same job."""
    results["runs"] = [*(old for old in results["runs"] if identity(old) != identity(run)), run]
    save(results, folder)


def identity(run: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(run[name] for name in ("case", "setting", "variant", "python", "repeat"))
