"""The GPU path, from probe to report, with supplied readings."""

import dataclasses
import gc
import json
import sys
import time
import types

import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from benchmarks import compare, host_memory, metrics, probes, process, report, worker
from benchmarks.spec import GIB, Case, Size, Workload

MIB = 1 << 20


class Card:
    platform, device_kind, local_hardware_id, used = "gpu", "Supplied Card", 1, 0

    def memory_stats(self):
        return {
            "bytes_in_use": self.used,
            "peak_bytes_in_use": 2 * self.used,
            "bytes_limit": 6 * GIB,
        }


def nvml(asked):
    return types.SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=lambda index: asked.append(index) or "card",
        nvmlDeviceGetHandleByUUID=lambda uuid: asked.append(uuid) or "card",
        nvmlDeviceGetMemoryInfo=lambda card: types.SimpleNamespace(used=3 * GIB, total=9 * GIB),
    )


def measured(variant, leak, value=1.0, **changes):
    gc.collect()  # Earlier tests' arrays must not be freed between two readings.
    card, kept = Card(), []
    run = {"case": "c", "setting": "", "variant": variant, "python": "", "repeat": 0, "samples": []}
    run |= {"measures": "both", "heat": None, "at_once": 1}

    def step(i):
        card.used += leak
        kept.append(jnp.zeros(256 * bool(leak)))
        return jnp.array(value, jnp.float32)

    def emit(sample=None, **event):
        run.update(event)
        run["samples"] += [sample] if sample else []

    worker.measure(Workload(step, 10), probes.Probes(card, nvml([])), emit, [0])
    return {**run, "status": "ok", **changes}


def results(*runs):
    case = Case("A case", {"common": "theirs", "well": "theirs, well", "safetrain": "ours"})
    made = {
        "date": "2026-01-01",
        "quick": True,
        "environment": probes.environment(Card()),
        "other_environments": {},
        "cases": {"c": dataclasses.asdict(case)},
        "runs": runs,
    }
    return json.loads(json.dumps(made))


def test_a_planted_leak_reaches_the_report(tmp_path):
    died = {"status": "out of memory", "step": 1234, "detail": "RESOURCE_EXHAUSTED"}
    found = results(measured("common", MIB, **died), measured("safetrain", 0))
    head, *lines = report.case_table(found, "c")
    theirs, ours = (dict(zip(head, line, strict=True)) for line in lines)
    assert (theirs["GPU / step"], theirs["GPU peak"], ours["GPU / step"]) == (
        "1 MiB",
        "24 MiB",
        "0 B",
    )
    assert (theirs["Live arrays / step"], ours["Whole card (NVML)"]) == ("1 KiB", "3 GiB")
    assert theirs["Note"].startswith("out of memory at step 1,234")
    assert "Device: GPU (Supplied Card" in report.write(found, tmp_path).read_text()
    assert report.problems(found) == []


def test_the_arrays_peak_is_the_gpus_where_there_is_one():
    run, read = measured("common", MIB), metrics.metric("array_peak")[1]
    assert read(run) == 24 * MIB
    run["samples"], run["peak_rss"] = [], run["baseline"]["rss"] + 5
    assert read(run) == 5


@pytest.mark.parametrize("value", [[1.1, 2.2], [-1.0, -2.0], [2.0, 1.0], [1.0, np.nan], 1.5])
def test_a_different_result_is_an_error(value):
    found = results(measured("well", 0, [1.0, 2.0]), measured("safetrain", 0, value))
    assert report.problems(found) == ["c  safetrain computed something else"]


def test_a_gpu_is_allowed_tf32s_rounding_and_a_cpu_is_not():
    found = results(measured("well", 0), measured("safetrain", 0, value=1 + 8 * 2**-11))
    assert compare.disagreements(found, metrics.rows(found, "c")) == []
    found["environment"]["platform"] = "cpu"
    assert len(compare.disagreements(found, metrics.rows(found, "c"))) == 1


def test_time_and_memory_come_each_from_their_own_process():
    timed, weighed = (measured("well", 0, measures=kind) for kind in ("time", "memory"))
    for run, number in (timed, 1), (weighed, 2):
        run["peak_rss"] = run["baseline"]["rss"] + number
        run["samples"] = [{**sample, "seconds": number} for sample in run["samples"]]
    (row,) = metrics.rows(results(timed, weighed), "c")
    assert (row.values("time"), row.values("peak")) == ([1], [2])
    assert "MALLOC_MMAP_THRESHOLD_" in process.worker_environment("cpu", "memory")
    assert "MALLOC_MMAP_THRESHOLD_" not in process.worker_environment("cpu", "time")


@pytest.mark.parametrize("status", ["Name: python\n", None])
@pytest.mark.parametrize("is_a_record", [False, True])
def test_the_peak_without_the_kernels_mark(status, is_a_record, tmp_path, monkeypatch):
    """As under gVisor, which has no VmHWM, and where there is no /proc."""
    if status:
        (tmp_path / "status").write_text(status)
    monkeypatch.setattr(host_memory, "_SELF", tmp_path if status else tmp_path / "none")
    gc.collect()
    host_memory.trim()  # Or the block could fit in what earlier tests have left resident.
    now = psutil.Process().memory_info().rss
    assert now <= host_memory._lifetime_peak() + MIB  # In bytes, where Linux gives KiB.
    lifetime = iter([now + GIB, now + (2 if is_a_record else 1) * GIB])
    monkeypatch.setattr(host_memory, "_lifetime_peak", lifetime.__next__)
    peak, block, start = host_memory.Peak(), np.ones(200 * MIB, np.uint8), time.monotonic()
    while peak._seen < now + 150 * MIB and time.monotonic() < start + 20:
        time.sleep(0.01)
    del block
    peak.close()
    added = peak.read() - now
    assert added == 2 * GIB if is_a_record else 150 * MIB < added < 300 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this affinity")
def test_cores_are_those_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {3, 4, 5})
    assert probes.environment(Card())["cores"] == 3


def test_a_cards_memory_is_not_its_allocators_limit(monkeypatch):
    assert probes.card_memory(Card(), nvml([])) == 9 * GIB
    assert probes.card_memory(Card(), None) == 8 * GIB
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".25")
    assert probes.card_memory(Card(), None) == 24 * GIB


def test_the_drop_at_the_settled_reading_hides_no_growth():
    samples = [{"step": i, "rss": 10 * i - 500 * (i > 5)} for i in range(11)]
    run = {"samples": samples, "settled_first": {"step": 5}}
    assert metrics.metric("rss_growth")[1](run) == 90


def test_a_cpu_has_no_device_figures():
    cpu = Card()
    cpu.platform = "cpu"
    reading = probes.Probes(cpu, nvml([])).read()
    assert (reading["device"], reading["device_peak"], reading["nvml"]) == (None, None, None)


@pytest.mark.parametrize(("visible", "card"), [("", 1), ("4,6", 6), ("GPU-a,GPU-b", "GPU-b")])
def test_nvml_reads_the_card_that_jax_uses(visible, card, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    asked = []
    probes.Probes(Card(), nvml(asked))
    assert asked == [card]


def test_workers_do_not_preallocate(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    env = process.worker_environment("gpu")
    assert env["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert "XLA_PYTHON_CLIENT_ALLOCATOR" not in env


def test_sizes_follow_the_card():
    assert [Size(False, gib * GIB).room for gib in (6, 18, 60)] == [1, 2, 4]
    sizes = Size(True, GIB), Size(False), Size(False, GIB)
    assert [size.pick("quick", "cpu", "gpu") for size in sizes] == ["quick", "cpu", "gpu"]


def test_xlas_errors_of_exhaustion_are_results():
    assert worker.status_of(RuntimeError("INTERNAL: Failed to materialize symbols"))[0] == "crashed"
    assert worker.status_of(RuntimeError("RESOURCE_EXHAUSTED: 9GiB"))[0] == "out of memory"
    assert worker.status_of(RuntimeError("other"))[0] == "failed"


def test_the_report_says_when_workers_shared_the_machine():
    assert "shared" not in report.case_markdown(results(measured("well", 0)), "c")
    assert "8 workers shared" in report.case_markdown(results(measured("well", 0, at_once=8)), "c")


def test_the_report_says_when_there_were_no_repeats():
    once, again = measured("well", 0), measured("well", 0, repeat=1)
    assert "one process" in report.caveat(results(once), "c")
    assert report.caveat(results(once, again), "c") == ""
