"""Un-jitted `value_and_grad` and SGD on a wide `Sequential`."""

from __future__ import annotations  # This also runs on a JAX without jax.Array.

from typing import Any

import flax.linen as nn
import jax

from benchmarks.spec import Case, Headline, Size, Target, Workload, safetrain
from benchmarks.workloads import loops, mlp

CASE = Case(
    "Training a wide Sequential with SGD",
    {
        "common": "nn.Sequential, un-jitted",
        "well": "nn.Sequential, jitted and donated",
        "undonated": "nn.Sequential, jitted",
        "safetrain": "safetrain.Sequential, un-jitted",
        "safetrain_well": "safetrain.Sequential, jitted and donated",
    },
    targets=(
        Target("No array outlives a step", "live_growth", 0),
        Target("At most 1x un-jitted nn.Sequential's time", "time", 1, "common"),
    ),
    headline=Headline("Training a wide Sequential"),
    large_arrays=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    kind = (safetrain if variant.startswith("safetrain") else nn).Sequential
    model, variables, x = mlp.wide_sequential(kind, size.pick(400, 1600, 6400))

    def loss(variables: Any) -> jax.Array:
        return ((model.apply(variables, x) - 1) ** 2).mean()

    def step(variables: Any) -> Any:
        _, grads = jax.value_and_grad(loss)(variables)
        return jax.tree_util.tree_map(lambda p, g: p - 1e-5 * g, variables, grads)

    run = loops.jitted(variant, step)
    advance = loops.carrying(lambda v, i: run(v), variables)
    steps = 100 if loops.is_unjitted(variant) else None
    return Workload(advance, steps, loss, check_early=True, warm_up=size.pick(10, 10, 2))
