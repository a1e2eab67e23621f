"""Which workers to run, and in what order."""

from collections.abc import Iterator

from benchmarks import results as store
from benchmarks import summary
from benchmarks.cases import EARLY
from benchmarks.process import Job
from benchmarks.results import Results
from benchmarks.spec import PEAK_METRICS

Heat = list[Job]
"""One repeat of the variants of one setting."""

UPSTREAM = "common", "well"
"""What also runs under `--upstream-python`."""

_MOST_REPEATS = 12


def is_headline(results: Results, job: Job) -> bool:
    headline = results["cases"][job["case"]]["headline"]
    return headline is not None and headline["setting"] == job["setting"]


def is_early(results: Results, job: Job) -> bool:
    """Whether it runs before the headline's repeats, which can fill all of a short budget."""
    first_setting = results["cases"][job["case"]]["settings"][0]
    return job["case"] in EARLY and job["setting"] == first_setting and not job["repeat"]


def heats(results: Results, names: list[str], other: str, repeats: int | None) -> list[Heat]:
    """Every case once before any twice, in the order of `names`."""
    found = []
    for name in names:
        case = results["cases"][name]
        usual = 1 if results["quick"] else case["repeats"] or 3
        for setting in case["settings"]:
            variants = [v for v in case["variants"] if setting in case["only"].get(v, [setting])]
            order = [(v, "") for v in variants]
            order += [(v, other) for v in variants if other and v in UPSTREAM]
            found += [_heat(results, name, setting, order, i) for i in range(repeats or usual)]
            if _weighs_apart(results, name):
                found.append(
                    [{**j, "measures": "memory"} for j in _heat(results, name, setting, order)]
                )
    planned = {store.identity(job) for heat in found for job in heat}
    for run in results["runs"]:  # Further repeats that did not finish.
        is_wanted = run["case"] in names and run["python"] in ("", other)
        if is_wanted and run["status"] != "ok" and store.identity(run) not in planned:
            found.append([{name: run[name] for name in store.JOB}])
    return sorted(found, key=lambda heat: heat[0]["repeat"])


def further_heats(results: Results, names: list[str]) -> Iterator[Heat]:
    """More repeats of the headline's open comparisons. Each is chosen after the last has run."""
    for repeat in range(1, _MOST_REPEATS):
        for name in names:
            if (headline := results["cases"][name]["headline"]) is None:
                continue
            line = summary.line(results, name)
            again = line.unsettled()
            rows = [row for row in line.table if row.variant in again and not row.python]
            if rows and all(run["repeat"] < repeat for row in line.table for run in row.runs):
                order = [(row.variant, "") for row in rows]
                yield _heat(results, name, headline["setting"], order, repeat)


def _heat(
    results: Results, name: str, setting: str, order: list[tuple[str, str]], repeat: int = 0
) -> Heat:
    """Each repeat has the variants in the opposite order, so that none always follows another."""
    measures = "time" if _weighs_apart(results, name) else "both"
    shared = {"case": name, "setting": setting, "repeat": repeat, "measures": measures}
    turns = order[:: -1 if repeat % 2 else 1]
    return [{**shared, "variant": variant, "python": python} for variant, python in turns]


def _weighs_apart(results: Results, name: str) -> bool:
    """Quick sizes have no large arrays, and a GPU's are not the C allocator's."""
    case = results["cases"][name]
    has_host_peak = bool((PEAK_METRICS - {"array_peak"}).intersection(case["columns"]))
    is_on_host = results["environment"]["platform"] == "cpu" or has_host_peak
    return case["large_arrays"] and is_on_host and not results["quick"]
