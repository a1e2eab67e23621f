"""An optimizer's `update` alone, on fixed gradients."""

from collections.abc import Callable
from typing import Any

import optax

from benchmarks.spec import Workload, safetrain
from benchmarks.workloads import loops, mlp

VARIANTS = {
    "common": "optax, un-jitted",
    "well": "jax.jit(tx.update)",
    "donated": "jax.jit(tx.update), donated",
    "safetrain": "safetrain.optax, un-jitted",
    "safetrain_well": "safetrain.optax, jitted and donated",
}
OPTIMIZERS: dict[str, Callable[[Any], Any]] = {
    "radam": lambda ox: ox.radam(1e-3),
    "adam": lambda ox: ox.adam(1e-3),
    "adamw": lambda ox: ox.adamw(1e-3),
    "MultiSteps": lambda ox: ox.MultiSteps(ox.adam(1e-3), 8),
    "apply_if_finite": lambda ox: ox.apply_if_finite(ox.adam(1e-3), 5),
}


def optimizer(name: str, variant: str) -> Any:
    return OPTIMIZERS[name](safetrain.optax if variant.startswith("safetrain") else optax)


def tree(leaves: int, values: int, seed: int = 0) -> Any:
    return mlp.on_device({f"w{i}": mlp.normal(values, seed=seed + i) for i in range(leaves)})


def updating(
    name: str, variant: str, leaves: int, steps: int | None, awaited: bool = False
) -> Workload:
    tx, params = optimizer(name, variant), tree(leaves, 1000)
    update = update_for(variant, tx)

    def step(last: Any, i: int) -> Any:
        new = update(params, last[1], params)
        if awaited:
            new[0]["w0"].block_until_ready()
        return new

    # By the eighth step RAdam has rectified, and MultiSteps emits.
    advance = loops.carrying(step, (None, tx.init(params)))
    return Workload(advance, steps, lambda last: last[0], check_early=True, warm_up=8)


def update_for(variant: str, tx: Any) -> Callable[..., Any]:
    if loops.is_unjitted(variant):
        return tx.update
    return loops.jit_for(variant)(tx.update, donate_argnums=() if variant == "well" else 1)
