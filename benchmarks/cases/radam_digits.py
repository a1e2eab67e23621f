"""An un-jitted RAdam loop, in which only the import changes."""

from __future__ import annotations  # This also runs on a JAX without jax.Array.

from typing import Any

import jax
import optax

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import loops, mlp

CASE = Case(
    "Training an MLP on digits with RAdam",
    {
        "common": "optax.radam, un-jitted",
        "well": "optax.radam, jitted and donated",
        "safetrain": "safetrain.radam, un-jitted",
    },
    columns=("time", "compiles", "rss_slope", "live_slope", "Test accuracy"),
    targets=(Target("0 compiles a step", "compiles", 0),),
    tolerance=2e-2,
    in_quick=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    x, y = mlp.digits()
    batches = mlp.on_device([(x[i : i + 128], y[i : i + 128]) for i in range(0, 1408, 128)])
    tx = (safetrain if variant == "safetrain" else optax).radam(0.03)
    step = loops.sgd_step(mlp.loss, tx)
    if variant == "well":
        step = jax.jit(step, donate_argnums=0)
    state = loops.first_state(mlp.on_device(mlp.weights([64, 128, 10])), tx)
    extras = {}

    def check(state: Any) -> Any:
        logits = mlp.forward(state[0], x[1408:])
        extras["Test accuracy"] = float((logits.argmax(-1) == y[1408:]).mean())
        return extras["Test accuracy"], mlp.cross_entropy(logits, y[1408:])

    advance = loops.carrying(lambda state, i: step(state, batches[i % len(batches)]), state)
    return Workload(advance, size.pick(100, 300), check, extras=lambda: extras)
