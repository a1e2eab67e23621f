"""From supplied times to verdicts and the summary table."""

import dataclasses
import io
import json
import re

import numpy as np
import pytest
from rich.console import Console

from benchmarks import compare, metrics, ratios, report, summary, targets
from benchmarks.spec import Case, Headline, Target

VARIANTS = "common", "well", "scan", "safetrain", "safetrain_well"


def run(variant, times, repeat=0, heat=None, leak=0, **changes):
    samples = [
        {"step": i, "seconds": float(t), "rss": leak * i, "device": None}
        for i, t in enumerate(times)
    ]
    job = {"case": "c", "setting": "", "variant": variant, "python": "", "repeat": repeat}
    how = {"measures": "both", "heat": heat, "at_once": 1, "status": "ok", "check": [1.0]}
    return {**job, **how, "samples": samples, **changes}


def results(runs, **declared):
    case = Case("A case", {v: v for v in VARIANTS}, headline=Headline("A row"), **declared)
    made = {"environment": {"platform": "cpu"}, "other_environments": {}, "quick": False}
    return json.loads(json.dumps({**made, "cases": {"c": dataclasses.asdict(case)}, "runs": runs}))


def verdict(*runs):
    return compare.verdict(compare.ratio(*metrics.rows(results(runs), "c")))


@pytest.mark.parametrize(
    ("found", "text"),
    [
        (ratios.Ratio(0.42, 0.1, 1.7), "inconclusive: 2.38x (0.588 to 10) slower"),
        (ratios.Ratio(1.05, 0.95, 1.16), "inconclusive: 1.05x (0.95 to 1.16) faster"),
        (ratios.Ratio(1.01, 0.96, 1.06), "tie: 1.01x (0.96 to 1.06) faster"),
        (ratios.Ratio(0.95, 0.93, 0.97), "1.05x (1.03 to 1.08) slower"),
        (ratios.Ratio(4.0), "inconclusive: 4x (no interval) faster"),
    ],
)
def test_only_a_narrow_interval_is_a_tie(found, text):
    assert compare.verdict(found) == text


def test_taking_turns_shows_a_tenth_that_drift_would_hide():
    rng, runs = np.random.default_rng(0), []
    for repeat, machine in enumerate([1.0, 1.5, 0.8]):
        drift = machine * rng.lognormal(0, 0.3, 20)
        for variant, cost in ("well", 1.1), ("safetrain", 1.0):
            runs.append(run(variant, cost * drift * rng.lognormal(0, 0.03, 20), repeat, repeat))
    assert re.fullmatch(r"1\.(09|1|11)x .* faster", verdict(*runs))
    assert verdict(*({**each, "heat": None} for each in runs)).startswith("inconclusive")


@pytest.mark.parametrize("heat", [None, "h"])
def test_one_process_each_settles_only_a_large_difference(heat):
    ours = run("safetrain", [1.0, 1.001] * 5, heat=heat)
    assert verdict(run("well", [1.05] * 10, heat=heat), ours).startswith("inconclusive")
    assert verdict(run("well", [2.0] * 10, heat=heat), ours).startswith("2x")


def measured(**times):
    leaks = {"common": 3 << 20, "well": 10, "scan": 20}
    return [
        run(v, [t, t], repeat, repeat, leaks.get(v, 30))
        for repeat in range(3)
        for v, t in times.items()
    ]


def common_cells(found):
    return summary.against_common(summary.lines(found))[1][1:]


def expert_cells(found):
    return summary.against_expert(summary.lines(found))[1][1:]


def shown(found):
    console = Console(file=io.StringIO(), width=160)
    report.show_cases(found, console)
    report.show_summary(found, console)
    return console.file.getvalue()


def test_the_summary_sets_like_against_like_and_the_best_against_the_best():
    goal = Target("A goal", "time", 1.2, "expert", variant="safetrain_well")
    runs = measured(common=100, well=2, scan=1, safetrain=20, safetrain_well=1.5)
    found = results(runs, targets=(goal,))
    assert common_cells(found) == ["+3 MiB per step", "flat", "5x faster"]
    assert expert_cells(found) == ["flat", "flat", "1.5x slower", "20x slower"]
    assert targets.grid(found)[1][2:] == ["1.5x (1.5 to 1.5)", "**missed**"]
    assert len(re.findall("^A row", shown(found), re.MULTILINE)) == 2


@pytest.mark.parametrize(
    ("each", "steps", "cell"),
    [
        (50 << 10, 10, "flat"),
        (-900 << 10, 10, "flat"),
        (200 << 10, 10, "+200 KiB per step"),
        (200, 10_000, "+200 B per step"),
    ],
)
def test_memory_is_flat_only_while_all_its_growth_is_within_noise(each, steps, cell):
    ends = {"settled_first": {"step": 5, "bytes": 1 << 30}}
    ends["settled_last"] = {"step": 5 + steps, "bytes": (1 << 30) + each * steps}
    found = results([run(variant, [1, 1], **ends) for variant in ("common", "safetrain")])
    assert common_cells(found)[:2] == [cell, cell]


@pytest.mark.parametrize(
    ("live", "cell"), [([0, 64, 128, 192], "+64 B per step"), ([0, 64, 0, 64], "flat")]
)
def test_arrays_that_pile_up_are_never_flat(live, cell):
    samples = [{"step": i, "rss": 0, "live": count} for i, count in enumerate(live)]
    assert common_cells(results([run("safetrain", [], samples=samples)]))[1] == cell


def test_a_peak_says_so_and_so_does_a_worker_that_died():
    peak = {"baseline": {"rss": 1 << 20}, "peak_rss": 6 << 20}
    died = {"status": "crashed", "step": 40, "detail": "SIGSEGV"}
    found = results([run("common", [1, 1], **peak), run("safetrain", [1, 1], **died)])
    found["cases"]["c"]["headline"]["memory"] = "array_peak"
    assert common_cells(found) == ["5 MiB peak", "crashed at step 40", "not measured"]


@pytest.mark.parametrize("upstream", [1.05, 3])
def test_a_quick_run_prints_only_what_it_settles(upstream):
    times = {"common": upstream, "well": 1.05, "scan": 1.05, "safetrain": 1}
    found = results([run(v, [t, 1.001 * t] * 5, heat="h") for v, t in times.items()])
    assert "inconclusive" in shown(found)
    text = shown({**found, "quick": True})
    assert "inconclusive" not in text and "tuned safetrain" not in text
    has_row = bool(re.search(r"^A row +flat +flat +3x faster", text, re.MULTILINE))
    assert (has_row, "could not settle it: A row." in text) == (upstream == 3, upstream != 3)


def test_the_expert_is_the_common_form_where_that_is_fastest():
    found = results(measured(common=1, well=2, scan=3, safetrain=1, safetrain_well=2))
    assert expert_cells(found)[2] == "tie"


def test_no_claim_against_the_expert_until_each_of_its_forms_has_run():
    found = results(measured(common=100, well=2, safetrain=20, safetrain_well=1))
    assert common_cells(found)[2] == "5x faster"
    assert expert_cells(found) == ["not measured", "flat", "not measured", "not measured"]


def test_a_wrong_result_wins_nothing():
    runs = measured(common=100, well=2, scan=1, safetrain=20, safetrain_well=0.1)
    runs = [{**r, "check": [2.0]} if r["variant"] == "safetrain_well" else r for r in runs]
    assert expert_cells(results(runs))[2] == "20x slower"


def test_a_slower_form_does_not_stand_in_for_an_expert_that_failed():
    runs = measured(common=100, well=2, scan=1, safetrain=20, safetrain_well=1)
    runs[2].update(status="timed out", step=3, detail="over 1 s")
    assert expert_cells(results(runs))[2:] == ["not measured"] * 2


@pytest.mark.parametrize("paired", [False, True])
def test_two_processes_that_disagree_still_show_a_large_loss(paired):
    runs = [
        run(variant, [t, 1.01 * t] * 5, repeat, repeat if paired else None)
        for variant, repeat, t in [
            ("well", 0, 1),
            ("well", 1, 2),
            *[("safetrain", r, 150) for r in (0, 1)],
        ]
    ]
    assert verdict(*runs)[0].isdigit() and verdict(*runs).endswith("slower")
