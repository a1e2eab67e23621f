"""Measure one variant in this process: `launch.py worker JOB FOLDER`.

Everything is written to FOLDER as it happens, so that the parent can report a crash.
"""

import dataclasses
import importlib
import json
import mmap
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import probes
from benchmarks.cases import NAMES
from benchmarks.spec import GIB, Size, Unavailable, Workload

_SAMPLES = 20


def measure(work: Workload, probe: probes.Probes, emit: Callable[..., None], at: Any) -> None:
    """Run `work`. `at[0]` is kept at the number of the step in progress."""

    def run(first: int, last: int) -> Any:
        for i in range(first, last):
            at[0] = i + 1
            result = work.step(i)
        return jax.block_until_ready(result)

    def check(result: Any) -> list[float]:
        leaves = jax.tree_util.tree_leaves(work.check(result))
        return [float(np.abs(np.asarray(leaf)).mean(dtype=float)) for leaf in leaves][:32]

    probe.reset_peak()
    before, compiling = probe.read(), probe.compile_seconds
    start = time.perf_counter()
    work.compile() if work.compile else run(0, 1)
    emit(
        baseline=before,
        first_seconds=time.perf_counter() - start,
        first_peak_rss=probe.peak_rss(),
        compile_seconds=None if probe.compiles is None else probe.compile_seconds - compiling,
    )
    done = max(work.warm_up, 2)
    result = run(0 if work.compile else 1, done)
    if not jax.tree_util.tree_leaves(result):
        emit(invalid="it returns no array, so XLA computes nothing")
    if work.check_early:
        emit(check=check(result))
    emit(sample={"step": done, "seconds": None, **probe.read()})
    for end in np.linspace(done, done + work.steps, min(work.steps, _SAMPLES) + 1)[1:]:
        del result
        start = time.perf_counter()
        result = run(done, round(end))
        seconds = (time.perf_counter() - start) / (round(end) - done)
        done = round(end)
        emit(sample={"step": done, "seconds": seconds, **probe.read()})
    emit(peak_rss=probe.peak_rss())
    if not work.check_early:
        emit(check=check(result))
    emit(extras=work.extras())


def _run(job: dict[str, Any], emit: Callable[..., None], at: Any) -> None:
    device = jax.devices()[0]
    if job["platform"] not in (None, device.platform):
        raise Unavailable(f"this interpreter's JAX has no {job['platform'].upper()}")
    if job["case"] is None:
        described = {name: dataclasses.asdict(_module(name).CASE) for name in job["describe"]}
        emit(environment=probes.environment(device), cases=described)
        return
    nvml = None
    if device.platform == "gpu" and job["at_once"] == 1:  # NVML would count the others too.
        try:
            nvml = importlib.import_module("pynvml")
        except ImportError:
            emit(note="NVML is not installed")
    probe = probes.Probes(device, nvml)
    memory = None
    if device.platform == "gpu":
        memory = probes.memory_stats(device).get("bytes_limit") or 8 * GIB
    work = _module(job["case"]).build(job["variant"], Size(job["quick"], memory), job["setting"])
    measure(work, probe, emit, at)


def _module(name: str) -> Any:
    assert name in NAMES
    return importlib.import_module(f"benchmarks.cases.{name}")


def status_of(error: BaseException) -> tuple[str, str]:
    text = f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
    if isinstance(error, Unavailable):
        return "skipped", str(error)
    signs = "resource_exhausted", "out of memory", "cannot allocate memory"
    if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs):
        return "out of memory", text
    if "Failed to materialize symbols" in str(error):  # The alternative to a segfault.
        return "crashed", "XLA could not load another program"
    return "failed", text


def _end_with_parent() -> None:
    os.read(0, 1)  # Returns when the parent's end of the pipe closes.
    os._exit(1)


def main() -> None:
    job, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with open(folder / "events", "a") as events, open(folder / "step", "r+b") as step:

        def emit(**event: Any) -> None:
            print(json.dumps(event), file=events, flush=True)

        try:
            _run(job, emit, memoryview(mmap.mmap(step.fileno(), 8)).cast("q"))
            emit(status="ok")
        except Exception as error:
            traceback.print_exc()
            status, detail = status_of(error)
            emit(status=status, detail=detail)
    sys.stderr.flush()
    os._exit(0)  # Freeing thousands of leaked programs one by one takes a long time.


if __name__ == "__main__":
    main()
