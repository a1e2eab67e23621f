"""The folder in which `--report` collects from workers is removed however the script ends."""

import os
import signal
import time

import pytest

from tests.probes import python

REPORT = "-m", "safetrain", "--report", "-c"


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGKILL"])
def test_a_signal_ends_the_script_as_usual_and_leaves_no_folder(name, tmp_path):
    code = f"""
import os, signal, tempfile
print(len(os.listdir(tempfile.gettempdir())), flush=True)
os.setsid()
os.killpg(0, signal.{name})
"""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    (temporary := tmp_path / "a $folder").mkdir()
    done = python(*REPORT, code, check=False, TMPDIR=str(temporary))
    assert (done.stdout, done.returncode) == ("1\n", -getattr(signal, name))
    for _ in range(1200):  # Another process removes it.
        if os.listdir(temporary):
            time.sleep(0.05)
    assert not os.listdir(temporary)


def test_the_script_keeps_its_handlers_and_has_no_child_of_ours():
    code = """
import os, signal
print([signal.getsignal(number) for number in sorted(signal.valid_signals())])
try:
    os.wait()
except ChildProcessError:
    print("no child")
"""
    assert python(*REPORT, code).stdout == python("-c", code).stdout


def test_workers_are_reported_after_the_script_closes_its_descriptors():
    code = """
import os, subprocess, sys
os.closerange(3, 256)
subprocess.run([sys.executable, "-c", "import jax; jax.jit(lambda x: x + 1)(1)"], check=True)
"""
    assert "1 worker" in python(*REPORT, code).stderr
