import argparse
import io
import threading

import pytest
from rich.console import Console

from benchmarks import results as store
from benchmarks import runner, schedule
from benchmarks.spec import GIB

BOX = {"platform": "gpu", "cores": 16, "host_bytes": 128 * GIB, "device_bytes": 60 * GIB}


@pytest.mark.parametrize(
    ("changes", "room"),
    [
        ({}, 8),
        ({"platform": "cpu"}, 1),
        ({"cores": 1}, 1),
        ({"host_bytes": 16 * GIB}, 2),
        ({"device_bytes": 6 * GIB}, 3),
        ({"device_bytes": None}, 1),
    ],
)
def test_room_follows_the_scarcest_part(changes, room):
    assert schedule.room_for({**BOX, **changes}) == room


def run(folder, minutes=None):
    case = {"settings": [""], "variants": ["well", "safetrain"], "only": {}, "seconds": 9}
    cases = {"counted": {**case, "side_by_side": True}, "timed": case}
    results = {"format": 1, "quick": False, "environment": BOX, "cases": cases, "runs": []}
    options = argparse.Namespace(
        minutes=minutes, max_seconds=None, max_gib=None, jobs=2, out=folder
    )
    jobs = list(runner.plan(results, list(cases), "", 2))
    return schedule.run(results, jobs, options, Console(file=io.StringIO()))


def test_timed_cases_run_alone_and_every_case_runs_before_a_repeat(tmp_path, monkeypatch):
    pair, running = threading.Barrier(2, timeout=60), []

    def worker(job, *caps):
        running.append(job)
        company = len(running)
        if job["case"] == "counted":
            pair.wait()  # Only two that run at once get past this.
        running.remove(job)
        return {"status": "ok", "company": company}

    monkeypatch.setattr(schedule, "run_worker", worker)
    assert run(tmp_path) == 0
    runs = store.load(tmp_path)["runs"]
    assert [(r["repeat"], r["case"], r["at_once"]) for r in runs[::2]] == [
        (0, "timed", 1),
        (0, "counted", 2),
        (1, "timed", 1),
        (1, "counted", 2),
    ]
    assert {r["company"] for r in runs if r["case"] == "timed"} == {1}


def test_a_run_that_the_budget_cuts_is_left_to_do(tmp_path, monkeypatch):
    def worker(job, *caps):
        return {"status": "timed out" if job["repeat"] else "ok"}

    monkeypatch.setattr(schedule, "run_worker", worker)
    assert run(tmp_path, minutes=0.1) == 4
    assert [r["status"] for r in store.load(tmp_path)["runs"]] == ["ok"] * 4
