"""Run workers under time and memory caps, and turn however each ends into a result.

The workers of a *heat* start together, and then take turns, one sample at a time. So only one is
ever timed, and a slow spell of the machine falls on all of them alike.
"""

import contextlib
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.host_memory import RETURNING_ALLOCATOR

LAUNCHER = Path(__file__).with_name("launch.py")
WAITING = "<waiting for a turn>"
Job = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Limits:
    """`seconds` and `rss` end one worker, as its result. `deadline` and `stop` end the heat."""

    seconds: float
    rss: float = math.inf
    deadline: float = math.inf
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)

    @property
    def are_over(self) -> bool:
        return self.stop.is_set() or time.monotonic() > self.deadline


def worker_environment(platform: str | None, measures: str = "both") -> dict[str, str]:
    env = dict(os.environ)
    # With preallocation or the platform allocator, device figures would not show the arrays.
    env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    env.pop("XLA_PYTHON_CLIENT_ALLOCATOR", None)
    # A cache on disk would hide compile times.
    env["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    env["CUDA_DEVICE_ORDER"] = env.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # NVML's order.
    env["KERAS_BACKEND"] = "jax"
    if platform == "cpu":
        env["JAX_PLATFORMS"] = "cpu"
    return {**env, **RETURNING_ALLOCATOR} if measures == "memory" else env


def run_heat(jobs: list[Job], limits: Limits, other_python: str | None = None) -> list[Any]:
    """Each worker's events, merged, with its `status`, the `step` it reached and its `log`.

    A worker that was still running when the limits were over has None instead. A job whose
    `python` is set runs under `other_python`.
    """
    with contextlib.ExitStack() as stack:
        changed = threading.Event()
        workers = []
        for job in jobs:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="safetrain-bench-"))
            python = other_python if job.get("python") else None
            workers.append(_Worker(job, python or sys.executable, Path(folder), changed))
            stack.callback(workers[-1].close)
        _wait_for(workers, limits, changed)
        while not limits.are_over and not all(worker.has_ended for worker in workers):
            for worker in workers:
                if not worker.has_ended and not limits.are_over:
                    worker.give_turn()
                    _wait_for([worker], limits, changed)
        return [worker.result() if worker.has_ended else None for worker in workers]


def _wait_for(workers: list["_Worker"], limits: Limits, changed: threading.Event) -> None:
    """Until each has ended or asks for a turn. Only this time counts towards their caps."""
    while not limits.are_over:
        changed.clear()
        running = [w for w in workers if not w.is_waiting and not w.has_ended]
        if not running:
            return
        start = time.monotonic()
        changed.wait(0.1)
        for worker in running:
            worker.took += time.monotonic() - start
            worker.enforce(limits)


class _Worker:
    def __init__(self, job: Job, python: str, folder: Path, changed: threading.Event) -> None:
        self.took, self.is_waiting, self.has_ended = 0.0, False, False
        self._folder, self._changed = folder, changed
        self._log: list[str] = []
        self._stopped: tuple[str, str] | None = None
        (folder / "step").write_bytes(bytes(8))
        (folder / "events").touch()
        env = worker_environment(job["platform"], job.get("measures", "both"))
        # Its own session, so that Ctrl-C reaches us alone and we decide how the worker ends.
        self._process = subprocess.Popen(
            [python, str(LAUNCHER), "worker", json.dumps(job), str(folder)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**env, "TMPDIR": str(folder)},
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        for raw in self._process.stdout or ():
            line = raw.decode(errors="replace").rstrip()
            self._log += filter(None, [line.replace(WAITING, "")])
            if WAITING in line:
                self.is_waiting = True
                self._changed.set()
        self._process.wait()
        self.has_ended = True
        self._changed.set()

    def give_turn(self) -> None:
        self.is_waiting = False
        with contextlib.suppress(OSError):  # It has died while it waited.
            self._process.stdin.write(b".")  # type: ignore[union-attr]

    def enforce(self, limits: Limits) -> None:
        if self.took > limits.seconds:
            self._stopped = "timed out", f"over {limits.seconds:g} s"
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self._process.pid).memory_info().rss > limits.rss:
                self._stopped = "out of memory", f"over {limits.rss / 2**30:.3g} GiB of RSS"
        if self._stopped or self._process.poll() is not None:
            self._kill()  # A child of its own would hold the pipe open.

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if hasattr(os, "killpg"):
                os.killpg(self._process.pid, signal.SIGKILL)
            else:
                self._process.kill()

    def close(self) -> None:
        with self._process:
            if not self.has_ended:
                self._kill()
            self._reader.join()

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {"samples": [], "took": self.took, "log": self._log}
        for line in (self._folder / "events").read_text().split("\n")[:-1]:
            event = json.loads(line)
            result["samples"] += [event.pop("sample")] if "sample" in event else []
            result.update(event)
        result["step"] = int.from_bytes((self._folder / "step").read_bytes(), sys.byteorder)
        if "status" not in result:
            result["status"], result["detail"] = self._stopped or self._diagnose()
        return result

    def _diagnose(self) -> tuple[str, str]:
        code = self._process.returncode
        if code < 0:
            return "crashed", signal.Signals(-code).name
        return "failed", (self._log or [f"exit status {code}"])[-1][:200]
