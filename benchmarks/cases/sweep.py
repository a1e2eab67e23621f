"""A sweep over seeds, in which every trial rebuilds its model and optimizer."""

import functools
from typing import Any

import flax.linen as nn
import jax
import optax
from flax import nnx
from flax.training.train_state import TrainState

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import mlp

CASE = Case(
    "A 50-trial sweep with a jitted step",
    {
        "common": "upstream, rebuilt in each trial",
        "well": "upstream, built once",
        "safetrain": "safetrain, rebuilt in each trial",
    },
    unit="trial",
    settings=("Linen", "NNX"),
    targets=tuple(
        Target(f"{s}: 0 compiles after the first trial", "compiles", 0, None, s)
        for s in ("Linen", "NNX")
    ),
    repeats=2,
    side_by_side=True,
)


def _linen_step(state: Any, x: jax.Array, y: jax.Array) -> Any:
    value, grads = jax.value_and_grad(lambda p: mlp.cross_entropy(state.apply_fn(p, x), y))(
        state.params
    )
    return state.apply_gradients(grads=grads), value


@nnx.jit
def _nnx_step(model: Any, optimizer: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    value, grads = nnx.value_and_grad(lambda model: mlp.cross_entropy(model(x), y))(model)
    optimizer.update(model, grads)
    return value


def build(variant: str, size: Size, setting: str) -> Workload:
    x, y = mlp.on_device([array[:128] for array in mlp.digits()])
    ox, kind = (
        (safetrain.optax, safetrain.TrainState) if variant == "safetrain" else (optax, TrainState)
    )

    linen_step = (safetrain if variant == "safetrain" else jax).jit(_linen_step, donate_argnums=0)

    def parts() -> Any:
        return nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)]), ox.adam(1e-2)

    make = functools.cache(parts) if variant == "well" else parts

    def trial(seed: int) -> Any:
        net, tx = make()
        if setting == "Linen":
            state = kind.create(apply_fn=net.apply, params=net.init(jax.random.key(seed), x), tx=tx)
            for _ in range(10):
                state, value = linen_step(state, x, y)
            return value
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(
            nnx.Linear(64, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 10, rngs=rngs)
        )
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        return [_nnx_step(model, optimizer, x, y) for _ in range(10)][-1]

    return Workload(trial, size.pick(4, 48))
