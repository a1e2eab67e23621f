"""`results.json`.

Format 2 is `{format, date, quick, environment, other_environments, cases, runs}`. `cases` holds
each case's declaration, so a file can be reported on without the code that made it. A run has:

- `case`, `setting`, `variant`, `python` (a key of `other_environments`, or "") and `repeat`;
- `measures`: "time" or "memory" where a case reads them in separate processes, or else "both";
- `heat`: equal for runs that took turns, and None for one that did not;
- `status`, `at_once` (how many workers could run side by side) and `took`;
- its raw `samples`, in bytes and seconds, and the `settled_first` and `settled_last` readings;
- `check` and `values`, which stand for its result.

Format 1 has no `measures` or `heat`, and fewer fields in a declaration, which `load` fills in. Nor
has it settled readings or `values`, which are optional.
"""

import json
import os
from pathlib import Path
from typing import Any

FORMAT = 2
JOB = "case", "setting", "variant", "python", "repeat", "measures"
"""The fields that tell one run from another."""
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
    if version not in (1, FORMAT):
        raise UsageError(
            f"{path} has format {version}; this suite reads up to {FORMAT}. Upgrade it."
        )
    if version == 1:
        results["format"] = FORMAT
        for case in results["cases"].values():
            case.update(headline=None, large_arrays=False, gib=1)
            case["targets"] = [{"difference": False, **target} for target in case["targets"]]
        for run in results["runs"]:
            run.update(measures="both", heat=None, at_once=run.get("at_once", 1))
    return results


def save(results: Results, folder: Path) -> None:
    """Replace the file in one step, so that an interruption cannot damage it."""
    head = json.dumps({**results, "runs": None}, indent=1)
    runs = ",\n".join(json.dumps(run, separators=(",", ":")) for run in results["runs"])
    temporary = folder / "results.json.part"
    temporary.write_text(head.replace('"runs": null', f'"runs": [\n{runs}\n]') + "\n", "utf-8")
    os.replace(temporary, folder / "results.json")


def add(results: Results, run: dict[str, Any], folder: Path) -> None:
    """Save `run`, in place of an earlier try at the same job, unless that got further."""
    tries = [run, *(old for old in results["runs"] if identity(old) == identity(run))]
    best = max(tries, key=lambda each: (each["status"] == "ok", len(each["samples"])))
    results["runs"] = [*(old for old in results["runs"] if identity(old) != identity(run)), best]
    save(results, folder)


def identity(run: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(run[name] for name in JOB)
