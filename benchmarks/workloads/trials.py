"""Sweeps whose trials run in other processes. Those know nothing of safetrain but the flag.

`launch.py workloads.trials LIBRARY VARIANT WORKERS NUMBER...` runs those trials, itself or
on joblib's workers, and prints what each has measured as JSON.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from benchmarks.process import LAUNCHER
from benchmarks.spec import Unavailable
from benchmarks.workloads import transformer

VARIANTS = {
    "common": "python, with JAX's disk cache",
    "well": "the same, rewritten to take its numbers as arguments",
    "safetrain": "python -m safetrain --cache",
}

_PACKAGES = str(LAUNCHER.parent.parent)
_JAXS_CACHE = {
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
}


class Trial(NamedTuple):
    """What one trial has measured. A program that is read from disk is no compile."""

    first_step_seconds: float
    step_compiles: int
    all_compiles: int
    loss: float
    process: int


def run_trial(library: str, number: int, is_rewritten: bool) -> Trial:
    """Train for 20 steps, with this trial's rate, weight decay and dropout."""
    drawn, events = transformer.draw(number), list[str]()
    varied = {name: getattr(drawn, name) for name in ("peak", "weight_decay", "dropout")}
    numbers = transformer.draw(0)._replace(**varied)

    def listen(event: str, **details: str | int) -> None:
        events.append(event.rpartition("/")[2])

    def compiles() -> int:
        return events.count("compile_requests_use_cache") - events.count("cache_hits")

    jax.monitoring.register_event_listener(listen)
    net, batch = transformer.model(library, 0), transformer.tokens(8)
    state = jax.block_until_ready(transformer.first_state(net, numbers))
    step: Callable[..., Any]
    if is_rewritten:
        on_numbers = jax.jit(transformer.step_on_numbers, static_argnums=0, donate_argnums=2)
        step = functools.partial(on_numbers, net.apply, numbers)
    else:
        step = jax.jit(transformer.step(net, numbers), donate_argnums=0)
    before, start = compiles(), time.perf_counter()
    state = jax.block_until_ready(step(state, batch))
    seconds, step_compiles = time.perf_counter() - start, compiles() - before
    for _ in range(19):
        state = step(state, batch)
    jax.monitoring.unregister_event_listener(listen)
    return Trial(seconds, step_compiles, compiles(), float(state[-1]), os.getpid())


class Sweep:
    """Starts processes that share one disk cache, which is empty at first.

    Args:
        variant: "safetrain" starts them with `--cache`, and any other with JAX's own cache well set
            up. "well" also has the step rewritten to take its numbers as arguments.
    """

    def __init__(self, variant: str, library: str) -> None:
        folder = tempfile.mkdtemp()  # Inside the worker's own, which is removed.
        path = os.pathsep.join([_PACKAGES, *sys.path])
        self._env = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "true", "PYTHONPATH": path}
        flag = ["-m", "safetrain", f"--cache={folder}"] if variant == "safetrain" else []
        if not flag:
            self._env.update(_JAXS_CACHE, JAX_COMPILATION_CACHE_DIR=folder)
        self._command = [sys.executable, *flag, str(LAUNCHER), "workloads.trials", library, variant]

    def run(self, numbers: Iterable[int], workers: int = 0) -> list[Trial]:
        """Run these trials in one new process, or on its `workers`."""
        command = [*self._command, str(workers), *map(str, numbers)]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True)
        if "Unable to initialize backend" in done.stderr and done.returncode:
            raise Unavailable("the device admits no further process")
        if done.returncode:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
        return list(map(Trial._make, json.loads(done.stdout.splitlines()[-1])))


def main(library: str, variant: str, workers: str, *numbers: str) -> None:
    jobs = [(library, int(number), variant == "well") for number in numbers]
    if int(workers):
        from joblib import Parallel, delayed

        trials = Parallel(int(workers))(delayed(run_trial)(*job) for job in jobs)
    else:
        trials = [run_trial(*job) for job in jobs]
    print(json.dumps(trials))


if __name__ == "__main__":
    main(*sys.argv[1:])
