"""Run one worker under a time and memory cap, and turn however it ends into a result."""

import contextlib
import json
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

LAUNCHER = Path(__file__).with_name("launch.py")


def worker_environment(platform: str | None) -> dict[str, str]:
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
    return env


def run_worker(
    job: dict[str, Any],
    python: str | None,
    seconds: float,
    rss: float,
    stop: threading.Event | None = None,
) -> Any:
    """The worker's events, merged, with its `status` and the `step` that it reached."""
    with tempfile.TemporaryDirectory(prefix="safetrain-bench-") as name:
        folder = Path(name)
        (folder / "step").write_bytes(bytes(8))
        (folder / "events").touch()
        command = [python or sys.executable, str(LAUNCHER), "worker", json.dumps(job), name]
        env = {**worker_environment(job["platform"]), "TMPDIR": name}
        with open(folder / "log", "w") as log:
            # Its own session, so that Ctrl-C reaches us alone and we decide how the worker ends.
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
            )
        with process:
            try:
                stopped = _watch(process, seconds, rss, stop or threading.Event())
            finally:
                _kill(process)
        result: dict[str, Any] = {"samples": []}
        for line in (folder / "events").read_text().split("\n")[:-1]:
            event = json.loads(line)
            result["samples"] += [event.pop("sample")] if "sample" in event else []
            result.update(event)
        result["step"] = int.from_bytes((folder / "step").read_bytes(), sys.byteorder)
        if "status" not in result:
            ending = stopped or _diagnose(
                process.returncode, (folder / "log").read_text(errors="replace")
            )
            result["status"], result["detail"] = ending
        return result


def _watch(
    process: subprocess.Popen[bytes], seconds: float, rss: float, stop: threading.Event
) -> tuple[str, str] | None:
    deadline = time.monotonic() + seconds
    while process.poll() is None:
        if time.monotonic() > deadline:
            return "timed out", f"over {seconds:g} s"
        with contextlib.suppress(psutil.Error):
            if psutil.Process(process.pid).memory_info().rss > rss:
                return "out of memory", f"over {rss / 2**30:.3g} GiB of RSS"
        if stop.wait(0.1):
            return "interrupted", ""
    return None


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()


def _diagnose(code: int, log: str) -> tuple[str, str]:
    if code < 0:
        return "crashed", signal.Signals(-code).name
    return "failed", (log.strip().splitlines() or [f"exit status {code}"])[-1][:200]
