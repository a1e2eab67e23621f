"""This process's peak RSS, and the C allocator's part in it."""

import contextlib
import ctypes
import platform
import sys
import threading
import time
from pathlib import Path

import psutil

RETURNING_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "131072"}
"""Makes glibc return an array's pages when it is freed. Each new one must then fault them in."""

_SELF = Path("/proc/self")
_TRIM = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    """Return the pages that glibc holds free, so that RSS shows only what is in use."""
    if _TRIM is not None:
        _TRIM(0)


class Peak:
    """The highest RSS since this was made.

    Linux keeps that figure and can reset it. Elsewhere, and in sandboxes such as gVisor, there is
    only the peak of the process's life, which is ours if it has risen since. If it has not, the
    answer is the highest that a thread has seen.

    Args:
        wanted: The figure will be reported, so it is worth such a thread.
    """

    def __init__(self, wanted: bool = True) -> None:
        self._process = psutil.Process()
        try:
            (_SELF / "clear_refs").write_text("5")
            _high_water_mark()
            self._is_exact = True
        except (OSError, IndexError):
            self._is_exact = False
            self._earlier, self._seen, self._is_watching = _lifetime_peak(), 0, wanted
            threading.Thread(target=self._watch, daemon=True).start()

    def read(self) -> int:
        if self._is_exact:
            return _high_water_mark()
        lifetime = _lifetime_peak()
        risen = lifetime if lifetime > self._earlier else 0
        return max(risen, self._seen, self._process.memory_info().rss)

    def close(self) -> None:
        self._is_watching = False

    def _watch(self) -> None:
        while self._is_watching:
            with contextlib.suppress(psutil.Error):
                self._seen = max(self._seen, self._process.memory_info().rss)
            time.sleep(0.005)


def _high_water_mark() -> int:
    return int((_SELF / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _lifetime_peak() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
