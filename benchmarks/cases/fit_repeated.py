"""An EM-style loop: each round reweights the classes, and fits a new model under those weights."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import loops, mlp

CASE = Case(
    "200 fits in an EM-style loop",
    {
        "common": "a fit function that jits its own step",
        "well": "one jitted, donated step for all fits",
        "scan": "one scan over each epoch for all fits",
        "keras": "Keras 3, a new model for each fit",
        "safetrain": "safetrain.fit",
    },
    unit="fit",
    unchecked=("keras",),
    targets=(
        Target("0 compiles after the first fit", "compiles", 0),
        Target("0 bytes left on the device", "live_growth", 0),
        Target("Under 0.1 MiB of RSS a fit", "kept", 0.1 * 2**20),
    ),
    repeats=1,
    side_by_side=True,
)


def _weighted(params: Any, batch: Any, weights: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(
        mlp.forward(params, batch[0]), batch[1]
    )
    return (losses * weights[batch[1]]).mean()


@jax.jit
def _reweight(params: Any, x: jax.Array) -> jax.Array:
    return 0.1 / jax.nn.softmax(mlp.forward(params, x)).mean(0)


def build(variant: str, size: Size, setting: str) -> Workload:
    data = tuple(array[:1024] for array in mlp.digits())
    start = mlp.on_device(mlp.weights([64, 32, 10]))
    shared = jax.jit(loops.sgd_step(_weighted, optax.adam(1e-3)), donate_argnums=0)
    scan = loops.scanning(_weighted, optax.adam(1e-3), 64)

    def round_(weights: jax.Array, i: int) -> jax.Array:
        def loss(params: Any, batch: Any) -> jax.Array:
            return _weighted(params, batch, weights)

        tx = optax.adam(1e-3)
        if variant == "safetrain":
            params = safetrain.fit(loss, start, tx, data, 2, 64).params
        elif variant == "scan":
            params = scan(start, data, 2, weights)
        elif variant == "well":
            params = loops.hand_fit(shared, start, tx, data, 2, 64, True, weights)
        else:
            params = loops.hand_fit(
                jax.jit(loops.sgd_step(loss, tx)), start, tx, data, 2, 64, False
            )
        return _reweight(params, data[0])

    if variant == "keras":
        return Workload(lambda i: loops.keras_fit(start, data, 2, 64)(), size.pick(4, 40))
    return Workload(loops.carrying(round_, jnp.ones(10)), size.pick(4, 198))
