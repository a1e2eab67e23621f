"""Measure one variant in this process: `launch.py worker JOB FOLDER`.

Everything is written to FOLDER as it happens, so that the parent can report a crash. Before
anything that is timed, the worker asks for its turn on stdout and gets it as a byte on stdin.
"""

import contextlib
import dataclasses
import gc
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

from benchmarks import checks, host_memory, probes
from benchmarks.cases import NAMES
from benchmarks.process import WAITING
from benchmarks.spec import FIRST_CALL_METRICS, PEAK_METRICS, Size, Unavailable, Workload

_SAMPLES = 20
# A turn starts on cold caches, which a shorter sample would mostly measure.
_SAMPLE_SECONDS = 0.02
_turns = threading.Semaphore(0)


def measure(
    work: Workload,
    probe: probes.Probes,
    emit: Callable[..., None],
    at: Any,
    *,
    columns: tuple[str, ...] = (),
    memory_only: bool = False,
    take_turn: Callable[[], None] = lambda: None,
) -> None:
    """Run `work`, for a table with `columns`. `at[0]` is kept at the step in progress."""

    def run(first: int, last: int) -> Any:
        for i in range(first, last):
            at[0] = i * work.stride + 1
            result = work.step(i)
        return jax.block_until_ready(result)

    def sample(done: int, seconds: float | None) -> None:
        if memory_only:
            host_memory.trim()
        emit(sample={"step": done * work.stride, "seconds": seconds, **probe.read()})

    def settled(done: int) -> dict[str, int]:
        """What is in use, without garbage or the allocator's free pages."""
        gc.collect()
        host_memory.trim()
        reading = probe.read()
        return {
            "step": done * work.stride,
            "bytes": (reading["rss"] or 0) + (reading["device"] or 0),
        }

    if FIRST_CALL_METRICS.intersection(columns):
        take_turn()
    if memory_only:
        gc.collect()  # The set-up's garbage would make room for the step's arrays.
    host_memory.trim()
    peak = host_memory.Peak(wanted=bool(PEAK_METRICS.intersection(columns)))
    before, compiling = probe.read(), probe.compile_seconds
    start = time.perf_counter()
    work.compile() if work.compile else run(0, 1)
    emit(
        baseline=before,
        first_seconds=time.perf_counter() - start,
        first_peak_rss=peak.read(),
        compile_seconds=None if probe.compiles is None else probe.compile_seconds - compiling,
    )
    done = max(work.warm_up, 2)
    result = run(0 if work.compile else 1, done)
    if not jax.tree_util.tree_leaves(result):
        emit(invalid="it returns no array, so XLA computes nothing")
    if work.check_early:
        emit(**checks.summarise(work.check(result)))
    sample(done, None)
    count, samples = 1, min(work.steps or _SAMPLES, _SAMPLES)
    for i in range(samples):
        take_turn()
        if i == samples // 2:  # The first half has growth that happens once, such as new threads'.
            emit(settled_first=settled(done))
        if work.steps is not None:
            count = (i + 1) * work.steps // samples - i * work.steps // samples
        while True:
            del result
            start = time.perf_counter()
            result = run(done, done + count)
            seconds, done = time.perf_counter() - start, done + count
            if work.steps is not None or seconds > _SAMPLE_SECONDS:
                break
            count *= 2
        sample(done, seconds / count / work.stride)
    emit(peak_rss=peak.read())
    peak.close()
    emit(settled_last=settled(done))
    if not work.check_early:
        emit(**checks.summarise(work.check(result)))
    emit(extras=work.extras())


def _run(job: dict[str, Any], emit: Callable[..., None], at: Any) -> None:
    device = jax.devices()[0]
    if job["platform"] not in (None, device.platform):
        jax.devices("cuda")  # Raises the reason why that back end did not start.
        raise RuntimeError(f"JAX's default device is {device}. Unset JAX_PLATFORMS.")
    nvml = None
    if device.platform == "gpu":
        with contextlib.suppress(ImportError):
            nvml = importlib.import_module("pynvml")
    if job["case"] is None:
        # cuDNN and the compiler are loaded by the first program that needs them.
        image = jax.device_put(np.ones((1, 1, 4, 4), np.float32))
        jax.lax.conv(image, image, (1, 1), "SAME").block_until_ready()
        described = {name: dataclasses.asdict(_module(name).CASE) for name in job["describe"]}
        emit(environment=probes.environment(device, nvml), cases=described)
        _take_turn()  # Holds the device until any other such worker has tried for it.
        return
    probe = probes.Probes(device, nvml if job["alone"] else None)  # NVML counts the others too.
    module = _module(job["case"])
    work = module.build(job["variant"], Size(job["quick"], job["device_bytes"]), job["setting"])
    measure(
        work,
        probe,
        emit,
        at,
        columns=module.CASE.columns,
        memory_only=job["measures"] == "memory",
        take_turn=_take_turn,
    )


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


def _take_turn() -> None:
    os.write(1, f"{WAITING}\n".encode())
    _turns.acquire()


def _listen_to_parent() -> None:
    while os.read(0, 1):
        _turns.release()
    os._exit(1)  # The parent's end of the pipe has closed.


def main() -> None:
    job, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    threading.Thread(target=_listen_to_parent, daemon=True).start()
    with open(folder / "events", "a") as events, open(folder / "step", "r+b") as step:

        def emit(**event: Any) -> None:
            print(json.dumps(event), file=events, flush=True)

        try:
            _run(job, emit, memoryview(mmap.mmap(step.fileno(), 8)).cast("q"))
            emit(status="ok")
        except Exception as error:
            status, detail = status_of(error)
            if job["case"] is None:
                detail = f"{type(error).__name__}: {error}"  # CUDA's reasons take several lines.
            elif status == "failed":
                traceback.print_exc()
            emit(status=status, detail=detail)
    sys.stderr.flush()
    os._exit(0)  # Freeing thousands of leaked programs one by one takes a long time.


if __name__ == "__main__":
    main()
