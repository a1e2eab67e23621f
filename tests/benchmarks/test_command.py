import os
import pty
import signal
import subprocess
import sys
import time

import jax
import psutil
import pytest

from benchmarks import process, runner
from benchmarks import results as store
from tests.probes import ROOT, python

CASE = "--quick", "--case", "closed_over", "--repeats", "2", "--device", "cpu"
ASCII = {"PYTHONIOENCODING": "ascii"}


@pytest.mark.full
def test_interrupt_resume_report_and_compare(tmp_path):
    # A shell's background job ignores Ctrl-C, and so would its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    command = "-m", "benchmarks", *CASE, "--out", tmp_path
    with python(*command, start=True, PYTHONUNBUFFERED="1") as parent:
        next(line for line in parent.stdout if line.startswith("["))
        while not (workers := psutil.Process(parent.pid).children()):
            assert parent.poll() is None, "it ended before it could be interrupted"
            time.sleep(0.05)
        assert not any("jaxlib" in m.path for m in psutil.Process(parent.pid).memory_maps())
        time.sleep(0.2)
        parent.send_signal(signal.SIGINT)
        assert "--resume" in parent.communicate(timeout=60)[0]
    assert (parent.returncode, [w for w in workers if w.is_running()]) == (130, [])
    first = store.load(tmp_path)["runs"]
    assert 0 < len(first) < 6

    refused = python(*command, check=False)
    assert (refused.returncode, "already holds results" in refused.stderr) == (1, True)
    assert "Device: CPU" in python(*command, "--resume", **ASCII).stdout
    runs = store.load(tmp_path)["runs"]
    assert (runs[: len(first)], [run["status"] for run in runs]) == (first, ["ok"] * 6)

    report = (tmp_path / "report.md").read_text()
    assert "GPU" not in report
    assert (tmp_path / "closed_over.png").exists()
    python("-m", "benchmarks", "--report", tmp_path, "--out", tmp_path / "again")
    assert (tmp_path / "again" / "report.md").read_text() == report
    compared = python("-m", "benchmarks", "--compare", tmp_path, tmp_path, **ASCII).stdout
    assert compared.count("inconclusive: 1x") == 3


ENTRY_POINTS = {
    "module": ("-m", "benchmarks"),
    "script": ("-c", "from safetrain._bench import main; main()"),
}


def start_on_a_terminal(folder, *command):
    """The suite, the terminal's other end and the suite's workers, once a heat is under way."""
    (temporary := folder / "temporary").mkdir()
    terminal, its_end = pty.openpty()
    parent = subprocess.Popen(
        [*command, *CASE[:3], "--device", "cpu", "--out", folder / "out"],
        cwd=ROOT,
        env={**os.environ, "TMPDIR": str(temporary)},
        stdin=subprocess.DEVNULL,
        stdout=its_end if command[0] != "nohup" else subprocess.DEVNULL,
        stderr=its_end,
    )
    os.close(its_end)
    while len(workers := psutil.Process(parent.pid).children()) < 3:
        assert parent.poll() is None, "it ended before the hang-up"
        time.sleep(0.02)
    assert len(os.listdir(temporary)) == 3
    return parent, terminal, workers


@pytest.mark.full
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_hang_up_leaves_no_folder_and_no_worker(entry, tmp_path):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    parent, terminal, workers = start_on_a_terminal(tmp_path, sys.executable, *ENTRY_POINTS[entry])
    os.close(terminal)  # Printing fails from here on.
    for _ in range(2):  # From the shell, and from the kernel.
        parent.send_signal(signal.SIGHUP)
        time.sleep(0.01)
    assert parent.wait(60) > 0
    assert (os.listdir(tmp_path / "temporary"), [w for w in workers if w.is_running()]) == ([], [])


@pytest.mark.full
def test_under_nohup_a_hang_up_changes_nothing(tmp_path):
    parent, terminal, _ = start_on_a_terminal(tmp_path, "nohup", sys.executable, "-m", "benchmarks")
    os.close(terminal)
    parent.send_signal(signal.SIGHUP)
    assert (parent.wait(300), os.listdir(tmp_path / "temporary")) == (0, [])
    assert [run["status"] for run in store.load(tmp_path / "out")["runs"]] == ["ok"] * 3


@pytest.mark.full
def test_asking_for_a_gpu_without_one(tmp_path):
    out = tmp_path / "out"
    done = python(
        "-m", "benchmarks", "--device", "gpu", "--out", out, check=False, JAX_PLATFORMS="cpu"
    )
    assert (done.returncode, out.exists()) == (1, False)
    assert "no GPU" in done.stderr
    assert "Traceback" not in done.stderr + done.stdout


@pytest.mark.full
def test_a_plugins_own_error_reaches_the_user(tmp_path):
    plugin = tmp_path / "jax_plugins" / "xla_broken"
    plugin.mkdir(parents=True)
    (plugin / "__init__.py").write_text("def initialize(): raise OSError('Unable to load cuDNN')")
    options = {"check": False, "PYTHONPATH": f"{tmp_path}:{ROOT}", "JAX_PLATFORMS": "cpu"}
    done = python("-m", "benchmarks", "--device", "gpu", "--out", tmp_path / "out", **options)
    assert done.returncode == 1 and "Unable to load cuDNN" in done.stderr
    done = python("-m", "benchmarks", "--list", **options)
    assert done.returncode == 0 and "Unable to load cuDNN" in done.stderr


ENDINGS = {
    "os.kill(os.getpid(), signal.SIGSEGV)": "crashed",
    "time.sleep(99)": "timed out",
    "kept = b'x' * 300_000_000; time.sleep(99)": "out of memory",
    "sys.exit('no such module')": "failed",
}


def fake_worker(code, folder, monkeypatch):
    (folder / "worker.py").write_text(f"""
import json, os, pathlib, resource, signal, sys, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
job, folder = json.loads(sys.argv[2]), pathlib.Path(sys.argv[3])
def take_turn():
    print({process.WAITING!r}, flush=True)
    os.read(0, 1)
def finish():
    (folder / "events").write_text('{{"status": "ok"}}\\n')
{code}
""")
    monkeypatch.setattr(process, "LAUNCHER", folder / "worker.py")


@pytest.mark.parametrize("ending", ENDINGS)
def test_however_a_worker_ends_is_a_result(ending, tmp_path, monkeypatch):
    code = f"""
(folder / "events").write_text('{{"sample": {{"step": 5}}}}\\n{{"cut sh')
(folder / "step").write_bytes((7).to_bytes(8, sys.byteorder))
take_turn()
if job["ends"]: {ending}
take_turn()
finish()
"""
    fake_worker(code, tmp_path, monkeypatch)
    limits = process.Limits(3 if ENDINGS[ending] == "timed out" else 60, 200e6)
    jobs = [{"platform": "cpu", "ends": ends} for ends in (True, False)]
    ended, other = process.run_heat(jobs, limits)
    assert (ended["status"], ended["step"], ended["samples"]) == (ENDINGS[ending], 7, [{"step": 5}])
    assert other["status"] == "ok"  # Its wait does not count towards its own cap.


def test_workers_take_turns_one_at_a_time(tmp_path, monkeypatch):
    code = f"""
print("a warning", end="", file=sys.stderr, flush=True)
for _ in range(job["turns"]):
    take_turn()
    for mark in job["name"], job["name"].upper():
        with open({str(tmp_path / "order")!r}, "a") as file:
            file.write(mark)
        time.sleep(0.02)
finish()
"""
    fake_worker(code, tmp_path, monkeypatch)
    jobs = [{"platform": "cpu", "name": n, "turns": t} for n, t in [("a", 3), ("b", 1), ("c", 2)]]
    outcomes = process.run_heat(jobs, process.Limits(60))
    assert (tmp_path / "order").read_text() == "aAbBcCaAcCaA"
    assert [(each["status"], each["log"]) for each in outcomes] == [("ok", ["a warning"])] * 3


@pytest.mark.parametrize("is_exclusive", [False, True])
def test_a_card_that_admits_one_process_is_noticed(is_exclusive, tmp_path, monkeypatch):
    code = f"""
import fcntl
card = open({str(tmp_path / "card")!r}, "w")
fcntl.flock(card, fcntl.LOCK_NB | (fcntl.LOCK_EX if {is_exclusive} else fcntl.LOCK_SH))
take_turn()
finish()
"""
    fake_worker(code, tmp_path, monkeypatch)
    assert runner.is_exclusive("gpu") == is_exclusive


@pytest.mark.gpu
def test_a_real_gpu_reports_its_memory(tmp_path):
    python("-m", "benchmarks", *CASE[:-1], "gpu", "--out", tmp_path)
    results = store.load(tmp_path)
    assert results["environment"]["device"] == jax.devices()[0].device_kind
    for run in results["runs"]:
        last = run["samples"][-1]
        assert last["device_peak"] >= last["device"] >= last["live"] > 0
