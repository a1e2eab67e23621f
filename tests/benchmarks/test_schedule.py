import argparse
import dataclasses
import io
import threading
import time

import pytest
from rich.console import Console

from benchmarks import plan, runner, schedule
from benchmarks import results as store
from benchmarks.spec import GIB, Case, Headline

BOX = {"platform": "gpu", "cores": 16, "host_bytes": 128 * GIB, "device_bytes": 80 * GIB}
VARIANTS = {"common": "", "well": "", "safetrain": ""}
CASES = {
    "main": Case("", VARIANTS, settings=("a", "b"), headline=Headline("", "b"), side_by_side=True),
    "counted": Case("", {"well": "", "safetrain": ""}, side_by_side=True),
    "timed": Case("", VARIANTS),
}


@pytest.mark.parametrize(
    ("changes", "room"),
    [
        ({}, 8),
        ({"platform": "cpu"}, 1),
        ({"cores": 1}, 1),
        ({"host_bytes": 16 * GIB}, 2),
        ({"device_bytes": 8 * GIB}, 2),
        ({"device_bytes": None}, 1),
    ],
)
def test_room_follows_the_scarcest_part(changes, room):
    assert schedule.room_for({**BOX, **changes}) == room


def fresh(cases=CASES, **box):
    return {
        "format": store.FORMAT,
        "quick": False,
        "environment": {**BOX, **box},
        "other_environments": {},
        "cases": {name: dataclasses.asdict(case) for name, case in cases.items()},
        "runs": [],
    }


@pytest.fixture
def go(tmp_path, monkeypatch):
    """Runs a schedule with `worker(job)` for each worker. Gives the runs left, and the heats."""
    plenty = argparse.Namespace(available=128 * GIB)
    monkeypatch.setattr(schedule.psutil, "virtual_memory", lambda: plenty)

    def go(results, worker=lambda job: {}, exclusive=False, **changes):
        heats = []

        def run_heat(jobs, limits, python):
            heats.append(jobs)
            usual = {"status": "ok", "samples": [], "log": [], "detail": "", "step": 0}
            return [None if (x := worker(job)) is None else {**usual, **x} for job in jobs]

        monkeypatch.setattr(schedule, "run_heat", run_heat)
        options = dict.fromkeys(["minutes", "max_seconds", "max_gib", "case", "upstream_python"])
        options |= {"jobs": 2, "out": tmp_path, "repeats": 2, "quick": False, **changes}
        setup = runner.Setup(results, list(results["cases"]), exclusive=exclusive)
        options = argparse.Namespace(**options, started=time.monotonic())
        return schedule.Schedule(setup, options, Console(file=io.StringIO())).run(), heats

    return go


def outline(heats):
    return [(h[0]["case"], h[0]["setting"], h[0]["repeat"], len(h)) for h in heats]


def test_the_headline_comes_first_and_in_turns_and_then_every_case_before_a_repeat(go):
    left, heats = go(fresh())
    rest = lambda i: [("timed", "", i, 3), *[("main", "a", i, 1)] * 3, *[("counted", "", i, 1)] * 2]
    assert (left, outline(heats)[:2]) == (0, [("main", "b", 0, 3), ("main", "b", 1, 3)])
    assert sorted(outline(heats)[2:8]) == sorted(rest(0))
    assert sorted(outline(heats)[8:]) == sorted(rest(1))
    assert [job["variant"] for job in heats[1]] == [job["variant"] for job in heats[0]][::-1]


def test_the_headlines_repeats_leave_time_for_the_other_cases(go, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    heats = go(fresh(), lambda job: clock.__setitem__(0, clock[0] + 100) or {}, repeats=3)[1]
    assert [repeat for _, _, repeat, _ in outline(heats)[:9]] == [0, 1, 0, 0, 0, 0, 0, 0, 2]


def test_the_sweep_over_processes_runs_before_the_headlines_repeats(go):
    heats = go(fresh({**CASES, "sweep_processes": Case("", VARIANTS, settings=("a", "b"))}))[1]
    assert outline(heats)[:3] == [
        ("main", "b", 0, 3),
        ("sweep_processes", "a", 0, 3),
        ("main", "b", 1, 3),
    ]


@pytest.mark.parametrize(
    ("case", "sizes"),
    [(None, [("main", "b", 2)]), (["main"], [("main", "b", 3), ("main", "a", 3)])],
)
def test_quick_runs_the_readmes_two_variants_once_unless_a_case_is_named(case, sizes, go):
    results = {**fresh({"main": CASES["main"]}, platform="cpu"), "quick": True}
    close = lambda job: {"samples": [{"step": i, "seconds": 1} for i in range(2)]}
    left, heats = go(results, close, quick=True, case=case, repeats=None, jobs=None)
    assert (left, [(name, setting, n) for name, setting, _, n in outline(heats)]) == (0, sizes)
    assert {"common", "safetrain"} <= {job["variant"] for job in heats[0]}


def test_quick_starts_nothing_after_its_deadline(go, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    results = {**fresh(dict.fromkeys("abc", CASES["main"]), platform="cpu"), "quick": True}
    slow = lambda job: clock.__setitem__(0, clock[0] + 30) or {}
    left, heats = go(results, slow, quick=True, repeats=None, jobs=None)
    assert (left, len(heats)) == (2, 2)


def test_cases_about_counts_run_side_by_side(go):
    pair, results = threading.Barrier(2, timeout=60), fresh({"counted": CASES["counted"]})
    go(results, lambda job: {"place": pair.wait()})  # Only two that run at once get past this.
    assert [run["at_once"] for run in results["runs"]] == [2] * 4


@pytest.mark.parametrize("exclusive", [True, False])
def test_one_worker_at_a_time_on_an_exclusive_or_small_card(exclusive, go):
    results = fresh(device_bytes=(80 if exclusive else 4) * GIB)
    heats = go(results, exclusive=exclusive, jobs=8 if exclusive else None)[1]
    assert all(len(heat) == 1 and heat[0]["alone"] for heat in heats)
    assert {(run["at_once"], run["heat"]) for run in results["runs"]} == {(1, None)}


def test_a_run_that_the_budget_cuts_is_left_to_do(go, tmp_path):
    assert go(fresh(), lambda job: None if job["repeat"] else {})[0] == 11
    assert [run["status"] for run in store.load(tmp_path)["runs"]] == ["ok"] * 11


@pytest.mark.parametrize("status", ["out of memory", "timed out", "skipped", "failed", "crashed"])
def test_resuming_retries_what_did_not_finish_with_the_machine_to_itself(status, go, tmp_path):
    go(fresh(), lambda job: {"status": status} if job["variant"] == "common" else {})
    heats = go(store.load(tmp_path))[1]
    assert [(job["variant"], job["alone"]) for (job,) in heats] == [("common", True)] * 6
    assert [run["status"] for run in store.load(tmp_path)["runs"]] == ["ok"] * 22


@pytest.mark.parametrize(("noise", "repeats"), [(0, 3), (0.03, 5), (0.5, 12)])
def test_a_close_headline_is_repeated_until_a_tenth_would_show(noise, repeats, go):
    def worker(job):
        ours = 1 + noise * (-1) ** job["repeat"]
        seconds = {"common": 90, "well": 1, "safetrain": ours}[job["variant"]]
        return {"samples": [{"step": i, "seconds": seconds} for i in range(2)]}

    results = fresh({"main": dataclasses.replace(CASES["main"], settings=("b",))})
    go(results, worker, repeats=None)
    variants = [run["variant"] for run in results["runs"]]
    assert [variants.count(variant) for variant in VARIANTS] == [3, repeats, repeats]


def test_a_warning_is_passed_on_once(go, capsys):
    go(fresh(), lambda job: {"log": [f"W{job['repeat']} an old driver"]})
    assert capsys.readouterr().err == "W0 an old driver\n"


def test_large_arrays_are_weighed_apart_on_the_cpu_and_upstream_runs_under_the_other_python():
    cases = {"large": Case("", VARIANTS, columns=("time", "array_peak"), large_arrays=True)}
    kinds = lambda box: [h[0]["measures"] for h in plan.heats(box, ["large"], "old", 2)]
    assert kinds(fresh(cases, platform="cpu")) == ["time", "memory", "time"]
    assert kinds(fresh(cases)) == ["both", "both"]
    (heat,) = plan.heats(fresh(cases), ["large"], "old", 1)
    assert [job["variant"] for job in heat if job["python"] == "old"] == ["common", "well"]


def test_resuming_retries_a_further_repeat_and_keeps_the_try_that_got_further(go, tmp_path):
    died = {"status": "out of memory", "samples": [{"step": 4}]}
    go(fresh(), lambda job: died if job["repeat"] == 2 else {}, repeats=3)
    saved = store.load(tmp_path)["runs"]
    assert len(go(store.load(tmp_path), lambda job: {"status": "timed out"})[1]) == 11
    assert sorted(store.load(tmp_path)["runs"], key=store.identity) == sorted(
        saved, key=store.identity
    )
    go(store.load(tmp_path))
    assert {run["status"] for run in store.load(tmp_path)["runs"]} == {"ok"}
