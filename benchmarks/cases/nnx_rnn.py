"""`nnx.grad` through an `nnx.RNN`."""

import functools
from typing import Any

from flax import nnx

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import mlp

CASE = Case(
    "The gradient of an NNX GRU over 32 time steps",
    {
        "common": "un-jitted",
        "well": "nnx.jit_partial",
        "safetrain": "safetrain.nnx, un-jitted",
        "safetrain_well": "safetrain.nnx.jit",
    },
    unit="call",
    targets=(Target("0 compiles a call", "compiles", 0),),
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    lib = safetrain.nnx if variant.startswith("safetrain") else nnx
    model = lib.RNN(nnx.GRUCell(16, 32, rngs=nnx.Rngs(0)))
    x = mlp.on_device(mlp.normal(8, 32, 16))
    gradient = lib.grad(lambda model, x: (model(x) ** 2).mean())
    gradient = lib.jit(gradient) if variant == "safetrain_well" else gradient
    call: Any = functools.partial(gradient, model)
    if variant == "well":
        call = nnx.jit_partial(gradient, model, graph=False)
    steps = {"common": size.pick(2, 10), "safetrain": size.pick(2, 100)}.get(variant)
    return Workload(lambda i: call(x), steps, check_early=True)
