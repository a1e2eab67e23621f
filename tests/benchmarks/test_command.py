import json
import signal
import sys
import time

import jax
import psutil
import pytest

from benchmarks import process, runner
from benchmarks import results as store
from tests.probes import ROOT, python

CASE = "--quick", "--case", "closed_over", "--repeats", "1", "--device", "cpu"


@pytest.mark.full
def test_interrupt_resume_report_and_compare(tmp_path):
    # A shell's background job ignores Ctrl-C, and so would its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    command = "-m", "benchmarks", *CASE, "--out", tmp_path
    with python(*command, start=True, PYTHONUNBUFFERED="1") as parent:
        next(line for line in parent.stdout if line.startswith("[1/3]"))
        while not (workers := psutil.Process(parent.pid).children()):
            time.sleep(0.05)
        assert not any("jaxlib" in m.path for m in psutil.Process(parent.pid).memory_maps())
        time.sleep(0.2)
        parent.send_signal(signal.SIGINT)
        assert "--resume" in parent.communicate(timeout=60)[0]
    assert (parent.returncode, [w for w in workers if w.is_running()]) == (130, [])
    (first,) = store.load(tmp_path)["runs"]

    refused = python(*command, check=False)
    assert (refused.returncode, "already holds results" in refused.stderr) == (1, True)
    assert "Device: CPU" in python(*command, "--resume").stdout
    runs = store.load(tmp_path)["runs"]
    assert (runs[0], [run["status"] for run in runs]) == (first, ["ok"] * 3)

    report = (tmp_path / "report.md").read_text()
    assert "GPU" not in report
    assert (tmp_path / "closed_over.png").exists()
    python("-m", "benchmarks", "--report", tmp_path, "--out", tmp_path / "again")
    assert (tmp_path / "again" / "report.md").read_text() == report
    assert python("-m", "benchmarks", "--compare", tmp_path, tmp_path).stdout.count("tie") == 3


@pytest.mark.full
def test_asking_for_a_gpu_without_one(tmp_path):
    out = tmp_path / "out"
    done = python(
        "-m", "benchmarks", "--device", "gpu", "--out", out, check=False, JAX_PLATFORMS="cpu"
    )
    assert (done.returncode, out.exists()) == (1, False)
    assert "no GPU" in done.stderr
    assert "Traceback" not in done.stderr + done.stdout


ENDINGS = {
    "os.kill(os.getpid(), signal.SIGSEGV)": "crashed",
    "time.sleep(99)": "timed out",
    "kept = b'x' * 300_000_000; time.sleep(99)": "out of memory",
    "sys.exit('no such module')": "failed",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_however_a_worker_ends_is_a_result(ending, tmp_path, monkeypatch):
    (tmp_path / "worker.py").write_text(f"""
import os, pathlib, resource, signal, sys, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
folder = pathlib.Path(sys.argv[3])
(folder / "events").write_text('{{"sample": {{"step": 5}}}}\\n{{"cut sh')
(folder / "step").write_bytes((7).to_bytes(8, sys.byteorder))
{ending}
""")
    monkeypatch.setattr(process, "LAUNCHER", tmp_path / "worker.py")
    seconds = 2 if ENDINGS[ending] == "timed out" else 60
    result = process.run_worker({"platform": "cpu"}, sys.executable, seconds, 200e6)
    assert (result["status"], result["step"], result["samples"]) == (
        ENDINGS[ending],
        7,
        [{"step": 5}],
    )


def test_variants_alternate_and_upstream_also_runs_under_the_other_python():
    results = store.load(ROOT / "docs" / "results" / "cpu")
    jobs = [(j["variant"], j["python"]) for j in runner.plan(results, ["sequential"], "old", 2)]
    order = [("common", ""), ("well", ""), ("safetrain", ""), ("common", "old"), ("well", "old")]
    assert jobs == order + order[::-1]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(store.UsageError, match="format 99"):
        store.load(tmp_path)


@pytest.mark.gpu
def test_a_real_gpu_reports_its_memory(tmp_path):
    python("-m", "benchmarks", *CASE[:-1], "gpu", "--out", tmp_path)
    results = store.load(tmp_path)
    assert results["environment"]["device"] == jax.devices()[0].device_kind
    for run in results["runs"]:
        last = run["samples"][-1]
        assert last["device_peak"] >= last["device"] >= last["live"] > 0
