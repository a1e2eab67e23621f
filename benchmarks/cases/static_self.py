"""Objects with a jitted method, made and dropped."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.spec import Case, Size, Target, Workload, safetrain

CASE = Case(
    "Making and dropping an object that holds 16 MiB",
    {
        "common": "jax.jit, static self",
        "well": "jax.jit, weights as an argument",
        "safetrain": "safetrain.jit, static self",
    },
    unit="object",
    targets=(Target("Nothing stays alive", "live_growth", 0),),
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    x, product = jnp.ones(2048), jax.jit(jnp.dot)
    jit = (safetrain if variant == "safetrain" else jax).jit

    class Model:
        def __init__(self, seed: int) -> None:
            self.weights = jnp.full((2048, 2048), float(seed))

        def plain(self, x: jax.Array) -> jax.Array:
            return jnp.dot(self.weights, x)

        predict = jit(plain, static_argnums=0)

    def step(i: int) -> Any:
        model = Model(i)
        return jax.block_until_ready(
            product(model.weights, x) if variant == "well" else model.predict(x)
        )

    return Workload(step, size.pick(4, 20) if variant == "common" else None, check_early=True)
