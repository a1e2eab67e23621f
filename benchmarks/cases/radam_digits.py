"""An un-jitted RAdam loop, in which only the import changes, and the same loop rewritten."""

from __future__ import annotations  # This also runs on a JAX without jax.Array.

import functools
from typing import Any

import jax
import optax

from benchmarks.spec import Case, Headline, Size, Target, Workload, safetrain
from benchmarks.workloads import loops, mlp

CASE = Case(
    "Training an MLP on digits with RAdam",
    {
        "common": "optax.radam, un-jitted",
        "well": "optax.radam, jitted and donated",
        "scan": "optax.radam, a scan over each epoch",
        "safetrain": "safetrain.radam, un-jitted",
        "safetrain_well": "safetrain.radam, a scan over each epoch",
    },
    targets=(Target("0 compiles a step", "compiles", 0),),
    tolerance=2e-2,
    in_quick=True,
    headline=Headline("Training an MLP with RAdam"),
)
_BATCHES, _ROWS = 11, 128


def build(variant: str, size: Size, setting: str) -> Workload:
    x, y = mlp.digits()
    seen = _BATCHES * _ROWS
    stacked = x[:seen].reshape(_BATCHES, _ROWS, -1), y[:seen].reshape(_BATCHES, _ROWS)
    batches, stacked = mlp.on_device((list(zip(*stacked, strict=True)), stacked))
    tx = (safetrain if variant.startswith("safetrain") else optax).radam(0.03)
    step = loops.sgd_step(mlp.loss, tx)

    def scanned_epoch(state: Any, stacked: Any) -> Any:
        return jax.lax.scan(lambda state, batch: (step(state, batch), None), state, stacked)[0]

    scans = variant in ("scan", "safetrain_well")
    call = loops.jitted(variant, scanned_epoch if scans else step)

    def epoch(state: Any, i: int) -> Any:
        return call(state, stacked) if scans else functools.reduce(call, batches, state)

    def check(state: Any) -> Any:
        return state[0], mlp.loss(state[0], (x[seen:], y[seen:]))

    advance = loops.carrying(
        epoch, loops.first_state(mlp.on_device(mlp.weights([64, 128, 10])), tx)
    )
    epochs = size.pick(6, 30) if loops.is_unjitted(variant) else None
    return Workload(advance, epochs, check, check_early=True, stride=_BATCHES)
