"""Results that earlier releases wrote. The stored file is part of what c548718 committed."""

import argparse
import dataclasses
import gzip
import json
from pathlib import Path

import pytest

from benchmarks import metrics, report, runner
from benchmarks import results as store
from benchmarks.cases import closed_over, static_self

STORED = gzip.decompress(Path(__file__).with_name("results_format_1.json.gz").read_bytes())


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "results.json").write_bytes(STORED)
    return tmp_path


def test_format_1_opens_whole(folder):
    raw, results = json.loads(STORED), store.load(folder)
    assert raw["format"] == 1
    for old, new in zip(raw["runs"], results["runs"], strict=True):
        assert old.items() <= new.items()
    text = report.write(results, folder).read_text()
    assert (folder / "results.json").read_bytes() == STORED
    assert "it returns no array" in text and "timed out before step 1" in text
    assert report.problems(results) == []
    row = metrics.find(metrics.rows(results, "jitted_step"), "MultiSteps", "common")
    peaks = [run["peak_rss"] - run["baseline"]["rss"] for run in row.runs]
    assert row.values("array_peak") == peaks and metrics.size(sum(peaks) / 2) in text
    compared, later = report.comparison(results, results), store.load(folder)
    assert "optax, jitted and donated" in compared and "changed" not in compared
    later["cases"]["closed_over"]["large_arrays"] = True
    assert "may not compare: closed_over." in report.comparison(results, later)


def test_format_1_resumes_and_keeps_the_runs_of_changed_cases(folder, monkeypatch, capsys):
    saved = store.load(folder)
    cases = {"closed_over": closed_over.CASE, "static_self": static_self.CASE}
    found = {
        "environment": saved["environment"],
        "cases": {name: dataclasses.asdict(case) for name, case in cases.items()},
    }
    monkeypatch.setattr(runner, "describe", lambda *args: found)
    options = argparse.Namespace(out=folder, resume=True, quick=False, jobs=None)
    vars(options).update(device=None, case=None, upstream_python=None)
    setup = runner.prepare(options)
    assert (setup.names, setup.results["runs"]) == (["static_self"], saved["runs"])
    assert setup.results["cases"]["closed_over"] == saved["cases"]["closed_over"]
    assert "Keeping closed_over" in capsys.readouterr().err


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(store.UsageError, match="format 99"):
        store.load(tmp_path)
