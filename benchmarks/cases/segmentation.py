"""Inference with a segmentation network, and the benchmark that is too fast to be true."""

import functools
from typing import Any

import flax.linen as nn
import jax

from benchmarks.spec import Case, Headline, Size, Target, Workload, safetrain
from benchmarks.workloads import mlp

CASE = Case(
    "Inference with a segmentation network",
    {
        "common": "model.apply, un-jitted",
        "global": "jax.jit, output stored in a global",
        "well": "jax.jit(model.apply)",
        "safetrain": "safetrain.inference",
    },
    unit="image",
    columns=("time", "first", "compiles", "kept", "array_peak"),
    plot=("time", "first"),
    targets=(Target("At most 1x jax.jit(model.apply)'s time", "time", 1, "well"),),
    in_quick=True,
    headline=Headline("Running a segmentation network"),
    large_arrays=True,
    gib=2,
)
OUTPUT = None


class Segmenter(nn.Module):
    """Five gated, depthwise-convolution blocks with BatchNorm."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = nn.Conv(64, (3, 3))(x)
        for channels in (64, 64, 96, 128, 128):
            h = nn.Conv(x.shape[-1], (3, 3), feature_group_count=x.shape[-1])(x)
            h = nn.BatchNorm(use_running_average=not train)(h)
            x = nn.Conv(channels, (1, 1))(h) * nn.sigmoid(nn.Conv(channels, (1, 1))(h))
        return nn.Conv(2, (1, 1))(x)


def _store(variables: Any, x: jax.Array) -> None:
    global OUTPUT
    OUTPUT = Segmenter().apply(variables, x)


def build(variant: str, size: Size, setting: str) -> Workload:
    side, model = size.pick(32, 96, 512), Segmenter()
    x = mlp.on_device(mlp.normal(1, side, side, 3))
    variables = jax.tree.map(
        lambda leaf: 0.1 + abs(mlp.normal(*leaf.shape)) / leaf.shape[-1],
        jax.eval_shape(model.init, jax.random.key(0), x),
    )
    variables = mlp.on_device(variables)
    if variant == "safetrain":
        predict = safetrain.inference(model, variables)
    else:
        apply: Any = {
            "common": model.apply,
            "well": jax.jit(model.apply),
            "global": jax.jit(_store),
        }
        predict = functools.partial(apply[variant], variables)

    def extras() -> dict[str, Any]:
        if variant != "safetrain":
            return {}
        try:
            safetrain.inference(_store, variables)(x)
        except safetrain.TracerEscapeError:
            return {"note": "refuses the function that stores it, with TracerEscapeError"}
        raise AssertionError("safetrain accepted the function that stores its output in a global")

    steps = 2 if variant == "global" else None
    return Workload(
        lambda i: jax.block_until_ready(predict(x)), steps, check_early=True, extras=extras
    )
