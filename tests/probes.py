"""What the tests count. `test_probes.py` shows that each probe sees a planted leak."""

import contextlib
import gc
import os
import subprocess
import sys
import warnings
from pathlib import Path

import chex
import jax
import jax.extend
import numpy as np

import safetrain

ROOT = Path(__file__).parent.parent
STARTUP = ROOT / "tests" / "startup"
_compiles = []


def _listen(event, duration, **kwargs):
    if event == "/jax/core/compile/backend_compile_duration":
        _compiles.append(kwargs.get("fun_name"))


jax.monitoring.register_event_duration_secs_listener(_listen)


@contextlib.contextmanager
def compiles():
    """Yields a list that holds, after the block, the names of the programs compiled in it."""
    start, names = len(_compiles), []
    yield names
    names += _compiles[start:]


@contextlib.contextmanager
def no_compiles():
    with compiles() as names:
        yield
    assert not names, f"compiled {names}"


@contextlib.contextmanager
def installed(**options):
    """Other tests have imported libraries by now, for which it comes too late."""
    with warnings.catch_warnings(action="ignore", category=safetrain.LateInstallWarning):
        safetrain.install(**options)
    try:
        yield
    finally:
        safetrain.uninstall()


@contextlib.contextmanager
def gc_off():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def gc_not_due():
    """The collector is enabled, but starts no collection by itself."""
    gc.collect()
    before = gc.get_threshold()
    gc.set_threshold(1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def live_bytes():
    buffers = {}
    for array in jax.live_arrays():
        for shard in array.addressable_shards:
            buffers[shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    return sum(buffers.values())


def live_programs():
    return len(jax.extend.backend.get_backend().live_executables())


def _comparable(leaf):
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(leaf)
    return leaf


def assert_same(ours, theirs, rtol=1e-5, atol=1e-6):
    """The same tree, shapes and dtypes, and close values."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs), (ours, theirs)
    ours, theirs = jax.tree.map(_comparable, (ours, theirs))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (np.shape(a), jax.numpy.result_type(a)) == (np.shape(b), jax.numpy.result_type(b))
    chex.assert_trees_all_close(jax.device_get(ours), jax.device_get(theirs), rtol=rtol, atol=atol)


def python(*args, check=True, start=False, cwd=ROOT, **environment):
    """Run a fresh interpreter, with one CPU device."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "XLA_FLAGS": "", "PYTHONPATH": path, **environment}
    if "PYTHONPATH" in environment:  # It takes the place of ours, which led to `STARTUP`.
        env["PYTHONPATH"] += f"{os.pathsep}{STARTUP}"
    options = {"cwd": cwd, "env": env, "text": True}
    command = [sys.executable, *map(str, args)]
    if start:
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )
    done = subprocess.run(command, capture_output=True, timeout=600, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def take_subprocess_fallbacks():
    """The fallbacks that subprocesses have logged. Any that a test does not take will fail it."""
    files = sorted(Path(os.environ["SAFETRAIN_TEST_FALLBACKS"]).glob("*.txt"))
    messages = [file.read_text("utf-8") for file in files]
    for file in files:
        file.unlink()
    return messages
