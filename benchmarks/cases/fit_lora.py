"""Fine-tuning: nearly all of the model is frozen, and should be in memory once."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import loops, mlp

CASE = Case(
    "LoRA of rank 8 on a frozen MLP of 400 MiB, batch 32",
    {
        "common": "nnx.jit and nnx.Optimizer with wrt",
        "well": "split by hand, jitted and donated",
        "safetrain": "safetrain.fit with wrt",
    },
    unit="fit",
    columns=("time", "array_peak", "compiles"),
    plot=("time", "array_peak"),
    tolerance=2e-2,
    targets=(
        Target("At most 1.1x the peak of NNX with wrt", "array_peak", 1.1, "common"),
        Target("At most 1.1x the peak of the split loop", "array_peak", 1.1, "well"),
    ),
    large_arrays=True,
    gib=4,
)
_BATCH = 32


class _Layer(nnx.Module):
    def __init__(self, inputs: int, outputs: int, seed: int) -> None:
        scale = np.float32(inputs**-0.5)
        self.kernel = nnx.Param(mlp.on_device(mlp.normal(inputs, outputs, seed=seed) * scale))
        self.down = nnx.LoRAParam(mlp.on_device(mlp.normal(inputs, 8, seed=seed) * scale))
        self.up = nnx.LoRAParam(mlp.on_device(np.zeros((8, outputs), np.float32)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.kernel[...] + x @ self.down[...] @ self.up[...]


def _loss(model: nnx.Sequential, batch: Any) -> jax.Array:
    return mlp.cross_entropy(model(batch[0]), batch[1])


def build(variant: str, size: Size, setting: str) -> Workload:
    data = tuple(array[: size.pick(64, 512, 1792)] for array in mlp.digits())
    width, tx = size.pick(128, 2048), optax.adam(1e-3)

    @functools.cache
    def pretrained() -> nnx.Sequential:
        """Made in the first step, so that the peak includes it."""
        layers: list[Any] = [_Layer(64, width, 0)]
        for seed in range(1, size.pick(3, 26)):
            layers += jax.nn.tanh, _Layer(width, width, seed)
        return nnx.Sequential(*layers, _Layer(width, 10, 0))

    @nnx.jit
    def nnx_step(model: Any, optimizer: Any, batch: Any) -> None:
        grads = nnx.grad(_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, batch)
        optimizer.update(model, grads)

    def split_loss(adapters: Any, batch: Any, frozen: Any, graph: Any) -> jax.Array:
        return _loss(nnx.merge(graph, adapters, frozen), batch)

    split_step = jax.jit(loops.sgd_step(split_loss, tx), donate_argnums=0)

    def adapters() -> Any:
        if variant == "safetrain":
            result = safetrain.fit(_loss, pretrained(), tx, data, 1, _BATCH, wrt=nnx.LoRAParam)
            return nnx.state(result.params, nnx.LoRAParam)
        if variant == "well":
            graph = nnx.graphdef(pretrained())
            start, frozen = nnx.state(pretrained(), nnx.LoRAParam, ...)
            return loops.hand_fit(split_step, start, tx, data, 1, _BATCH, True, frozen, graph)
        model = nnx.clone(pretrained())
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)
        for rows in loops.shuffled(len(data[0]), 0).reshape(-1, _BATCH):
            nnx_step(model, optimizer, tuple(array[rows] for array in data))
        return nnx.state(model, nnx.LoRAParam)

    return Workload(lambda i: jax.block_until_ready(jax.tree.leaves(adapters())[-1]), 2)
