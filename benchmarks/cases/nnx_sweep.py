"""A sweep under `nnx.jit`. Each trial builds a model and an optimizer, and takes 20 steps."""

from typing import Any

import jax
import optax
from flax import nnx

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import loops, mlp, nnx_steps

CASE = Case(
    "A sweep of NNX models with lambdas and changing numbers",
    {
        "common": "nnx.jit",
        "well": "the whole trial under jax.jit, as a scan",
        "safetrain": "safetrain.nnx.jit",
        "safetrain_well": "the whole trial under safetrain.jit",
    },
    unit="trial",
    targets=(
        Target("0 compiles from the third trial", "compiles", 0),
        Target("Under 0.1 MiB a trial", "kept", 0.1 * 2**20),
    ),
    repeats=2,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    lib = safetrain.nnx if variant.startswith("safetrain") else nnx
    step, x = lib.jit(nnx_steps.train), mlp.on_device(mlp.digits()[0][:128])

    def nodes(seed: Any, slope: Any, rate: Any) -> tuple[Any, Any]:
        rngs = nnx.Rngs(jax.random.key(seed))
        first, last = nnx.Linear(64, 32, rngs=rngs), nnx.Linear(32, 10, rngs=rngs)
        model = nnx.Sequential(first, lambda x: nnx.leaky_relu(x, slope), last)
        return model, lib.Optimizer(model, optax.adam(lambda count: rate), wrt=nnx.Param)

    @loops.jit_for(variant)
    def whole_trial(*numbers: Any) -> Any:
        return nnx_steps.scanned(nnx_steps.train, nodes(*numbers), 20, x)

    def trial(i: int) -> Any:
        numbers = i, 0.1 + i % 500 / 997, 1e-3 * (1 + i % 500 / 101)
        if variant in ("well", "safetrain_well"):
            return whole_trial(*numbers)
        model, optimizer = nodes(*numbers)
        return [step(model, optimizer, x) for _ in range(20)][-1]

    steps = {"common": size.pick(2, 20), "safetrain": size.pick(2, 398)}.get(variant)
    return Workload(trial, steps, check_early=True)
