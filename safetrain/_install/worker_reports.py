"""Bring what the workers have to report to the process that prints it.

Pools kill their workers, or keep them beyond the report. So each worker keeps a file up to date as
it goes, in a temporary folder that the reporting process owns.
"""

import atexit
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from safetrain._install import state
from safetrain._install.findings import Findings

_REFRESH_SECONDS = 1
# In the background, so that the script has no child of ours to wait for.
_REMOVE_AFTER = '(while [ -d "$0" ] && kill -0 "$1"; do sleep 1; done; rm -rf -- "$0") &'


def open_folder() -> None:
    """Begin to collect, unless this process does so already, or one that started it."""
    if state.report_folder is None:
        with contextlib.suppress(OSError):  # On a full disk, this process alone is reported.
            state.report_folder, state.collector = tempfile.mkdtemp("", "safetrain-"), os.getpid()
            _remove_when_this_process_ends(state.report_folder)


def _remove_when_this_process_ends(folder: str) -> None:
    """A signal skips `atexit`, and the handlers are the script's. So a shell watches us."""
    subprocess.call(
        ["/bin/sh", "-c", _REMOVE_AFTER, folder, str(os.getpid())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def close_folder() -> None:
    if state.report_folder is not None and state.collector == os.getpid():
        shutil.rmtree(state.report_folder, ignore_errors=True)
        state.report_folder = None


def of_workers() -> list[Findings]:
    """From each worker that has compiled or traced anything."""
    if state.report_folder is None or state.collector != os.getpid():
        return []
    files = sorted(Path(state.report_folder).glob("*.json"))
    return [Findings.from_json(json.loads(file.read_bytes())) for file in files]


class _Sender:
    """Writes one worker's file."""

    def __init__(self) -> None:
        self.pid, self._lock, self._sent = os.getpid(), threading.RLock(), ""
        self._name = f"{self.pid}-{time.time_ns()}"
        # Repeated calls send nothing, and they decide whether a line has stopped compiling.
        threading.Thread(target=self._refresh, name="safetrain-report", daemon=True).start()
        atexit.register(self.send)

    def send(self) -> None:
        if state.report_folder is None or self.pid != os.getpid():
            return
        # The folder is gone once the report is printed, and was never on another machine.
        with self._lock, contextlib.suppress(OSError):
            if (text := json.dumps(Findings.of_this_process())) != self._sent:
                file, self._sent = Path(state.report_folder, self._name), text
                file.write_text(text)
                file.replace(file.with_suffix(".json"))

    def _refresh(self) -> None:
        while True:
            time.sleep(_REFRESH_SECONDS)
            self.send()


_senders: dict[int, _Sender] = {}


def send() -> None:
    """In a worker, pass on what there is to report by now."""
    if state.report_folder is not None and state.collector != (pid := os.getpid()):
        (_senders.get(pid) or _senders.setdefault(pid, _Sender())).send()
