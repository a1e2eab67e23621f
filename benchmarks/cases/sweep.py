"""A sweep over seeds, in which every trial rebuilds its model and optimizer."""

from typing import Any

import flax.linen as nn
import jax
import optax
from flax import nnx
from flax.training.train_state import TrainState

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import loops, mlp, nnx_steps

CASE = Case(
    "A sweep over seeds, with a jitted step",
    {
        "common": "upstream, rebuilt in each trial",
        "well": "the whole trial under jax.jit, as a scan",
        "safetrain": "safetrain, rebuilt in each trial",
        "safetrain_well": "the whole trial under safetrain.jit",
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


def _nnx_step(model: Any, optimizer: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    value, grads = nnx.value_and_grad(lambda model: mlp.cross_entropy(model(x), y))(model)
    optimizer.update(model, grads)
    return value


def build(variant: str, size: Size, setting: str) -> Workload:
    x, y = mlp.on_device([array[:128] for array in mlp.digits()])
    is_ours = variant.startswith("safetrain")
    ox, kind = (safetrain.optax, safetrain.TrainState) if is_ours else (optax, TrainState)
    jit, nnx_step = loops.jit_for(variant), nnx.jit(_nnx_step)
    linen_step = jit(_linen_step, donate_argnums=0)

    def linen_state(seed: Any) -> Any:
        net = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
        params = net.init(jax.random.key(seed), x)
        return kind.create(apply_fn=net.apply, params=params, tx=ox.adam(1e-2))

    def nnx_nodes(seed: Any) -> tuple[Any, Any]:
        rngs = nnx.Rngs(jax.random.key(seed))
        first, last = nnx.Linear(64, 32, rngs=rngs), nnx.Linear(32, 10, rngs=rngs)
        model = nnx.Sequential(first, nnx.relu, last)
        return model, nnx.Optimizer(model, ox.adam(1e-2), wrt=nnx.Param)

    def trial(seed: int) -> Any:
        if setting == "NNX":
            nodes = nnx_nodes(seed)
            return [nnx_step(*nodes, x, y) for _ in range(10)][-1]
        state = linen_state(seed)
        for _ in range(10):
            state, value = linen_step(state, x, y)
        return value

    @jit
    def whole_trial(seed: Any) -> Any:
        if setting == "NNX":
            return nnx_steps.scanned(_nnx_step, nnx_nodes(seed), 10, x, y)
        return jax.lax.scan(lambda s, _: _linen_step(s, x, y), linen_state(seed), length=10)[1][-1]

    if variant in ("well", "safetrain_well"):
        return Workload(whole_trial, None, check_early=True)
    return Workload(trial, size.pick(4, 20 if variant == "common" else 200), check_early=True)
