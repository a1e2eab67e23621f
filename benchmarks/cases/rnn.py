"""The gradient of an RNN, through a closure that is new on every call."""

from typing import Any

import flax.linen as nn
import jax

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import mlp

CASE = Case(
    "The gradient of a GRU over 32 time steps",
    {
        "common": "un-jitted",
        "well": "jax.jit, made once",
        "safetrain": "safetrain.jit of a fresh closure",
        "safetrain_once": "safetrain.jit, made once",
    },
    unit="call",
    targets=(Target("0 compiles a call", "compiles", 0),),
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    model = nn.RNN(nn.GRUCell(32))
    batches = mlp.on_device(list(mlp.normal(4, 8, 32, 16)))
    params = jax.jit(model.init)(jax.random.key(0), batches[0])
    apply: Any = model.apply

    def gradient(params: Any, x: jax.Array) -> Any:
        return jax.grad(lambda params: (apply(params, x) ** 2).mean())(params)

    once = (safetrain if variant == "safetrain_once" else jax).jit(gradient)

    def step(i: int) -> Any:
        x = batches[i % 4]
        if variant == "safetrain":
            return safetrain.jit(lambda params: gradient(params, x))(params)
        return (gradient if variant == "common" else once)(params, x)

    steps = {"common": size.pick(4, 10), "safetrain": size.pick(4, 40)}.get(variant)
    return Workload(step, steps, check_early=True)
