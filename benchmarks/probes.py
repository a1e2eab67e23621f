"""Readings of a worker's memory and compiles, and of the machine that it runs on."""

import contextlib
import importlib.metadata
import os
import platform
import sys
from pathlib import Path
from typing import Any

import jax
import psutil

_COMPILE = "/jax/core/compile/backend_compile_duration"


class Probes:
    """Takes readings. One that is not available is None, never zero.

    Args:
        device: Has `platform`, `memory_stats()` and `local_hardware_id`.
        nvml: The `pynvml` module, if any.
    """

    def __init__(self, device: Any, nvml: Any = None) -> None:
        self._device, self._nvml, self._card = device, nvml, _card(device, nvml)
        self._process = psutil.Process()
        self.compiles: int | None = None
        self.compile_seconds = 0.0
        if hasattr(jax, "monitoring"):
            self.compiles = 0
            jax.monitoring.register_event_duration_secs_listener(self._listen)

    def _listen(self, event: str, duration_secs: float, **kwargs: str | int) -> None:
        if event == _COMPILE:
            self.compiles = (self.compiles or 0) + 1
            self.compile_seconds += duration_secs

    def read(self) -> dict[str, int | None]:
        stats = memory_stats(self._device)
        return {
            "rss": self._process.memory_info().rss,
            "live": _live_bytes(self._device),
            "compiles": self.compiles,
            "device": stats.get("bytes_in_use"),
            "device_peak": stats.get("peak_bytes_in_use"),
            "nvml": self._card_bytes(),
        }

    def _card_bytes(self) -> int | None:
        """The whole card's use: NVML's process ids are the host's, which a container cannot see."""
        if self._card is None:
            return None
        try:
            return int(self._nvml.nvmlDeviceGetMemoryInfo(self._card).used)
        except Exception:
            return None


def _card(device: Any, nvml: Any) -> Any:
    """NVML's handle, if it has one. It numbers every card in bus order; CUDA, the visible ones."""
    if nvml is None or device.platform != "gpu":
        return None
    index = getattr(device, "local_hardware_id", 0) or 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = visible.split(",")[index].strip() if visible else str(index)
    with contextlib.suppress(Exception):
        nvml.nvmlInit()
        if name.isdigit():
            return nvml.nvmlDeviceGetHandleByIndex(int(name))
        return nvml.nvmlDeviceGetHandleByUUID(name)
    return None


def card_memory(device: Any, nvml: Any) -> int | None:
    """All of a GPU's memory. The allocator's limit is a share of it, which the user can set."""
    if (card := _card(device, nvml)) is not None:
        with contextlib.suppress(Exception):
            return int(nvml.nvmlDeviceGetMemoryInfo(card).total)
    names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    share = float(next(filter(None, map(os.environ.get, names)), 0.75))
    limit = memory_stats(device).get("bytes_limit")
    return round(limit / share) if limit else None


def memory_stats(device: Any) -> dict[str, int]:
    """A GPU's allocator figures. A CPU's, if JAX ever has them, must not pass for a GPU's."""
    if device.platform != "gpu" or not hasattr(device, "memory_stats"):
        return {}
    return device.memory_stats() or {}


def _live_bytes(device: Any) -> int:
    arrays = jax.live_arrays() if hasattr(jax, "live_arrays") else device.client.live_buffers()
    sizes = {}
    for array in arrays:
        with contextlib.suppress(RuntimeError):  # Deleted since it was listed.
            sizes[array.unsafe_buffer_pointer()] = array.size * array.dtype.itemsize
    return sum(sizes.values())


def environment(device: Any, nvml: Any = None) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in ("jax", "jaxlib", "flax", "optax", "numpy", "keras"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0]
    processor = processor.strip(" \t:")
    return {
        "platform": device.platform,
        "device": processor if device.platform == "cpu" else device.device_kind,
        "device_bytes": card_memory(device, nvml),
        "processor": processor,
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "host_bytes": psutil.virtual_memory().total,
        "versions": versions,
    }
