"""A sweep under `nnx.jit`. Each trial builds a model and an optimizer, and takes 20 steps."""

from typing import Any

import jax
import optax
from flax import nnx

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import mlp, nnx_steps

CASE = Case(
    "A sweep of NNX models with lambdas and changing numbers",
    {
        "common": "nnx.jit",
        "well": "nnx.jit, rewritten with the numbers in Variables",
        "safetrain": "safetrain.nnx.jit",
    },
    unit="trial",
    targets=(
        Target("0 compiles from the third trial", "compiles", 0),
        Target("Under 0.1 MiB a trial", "rss_slope", 0.1 * 2**20),
    ),
    repeats=2,
    side_by_side=True,
)


class _Leaky(nnx.Module):
    def __init__(self, slope: float) -> None:
        self.slope = nnx.Variable(slope)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.leaky_relu(x, self.slope.get_value())


def build(variant: str, size: Size, setting: str) -> Workload:
    lib = safetrain.nnx if variant == "safetrain" else nnx
    step, x = lib.jit(nnx_steps.train), mlp.on_device(mlp.digits()[0][:128])
    adam = optax.inject_hyperparams(optax.adam)(learning_rate=0.0)

    def trial(i: int) -> Any:
        rngs, slope, rate = nnx.Rngs(i), 0.1 + i / 997, 1e-3 * (1 + i / 101)
        is_rewritten = variant == "well"
        activation = _Leaky(slope) if is_rewritten else lambda x: nnx.leaky_relu(x, slope)
        layers: Any = nnx.Linear(64, 32, rngs=rngs), activation, nnx.Linear(32, 10, rngs=rngs)
        model = nnx.Sequential(*layers)
        tx = adam if is_rewritten else optax.adam(lambda count: rate)
        optimizer = lib.Optimizer(model, tx, wrt=nnx.Param)
        if is_rewritten:
            optimizer.opt_state.hyperparams["learning_rate"][...] = rate
        return [step(model, optimizer, x) for _ in range(20)][-1]

    return Workload(trial, size.pick(2, 48 if variant == "common" else 398), check_early=True)
