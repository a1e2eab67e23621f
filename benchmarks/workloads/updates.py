"""An optimizer's `update` alone, on fixed gradients."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from benchmarks.spec import Workload, safetrain
from benchmarks.workloads import loops, mlp

VARIANTS = {
    "common": "optax, un-jitted",
    "well": "jax.jit(tx.update)",
    "safetrain": "safetrain.optax, un-jitted",
}
OPTIMIZERS: dict[str, Callable[[Any], Any]] = {
    "radam": lambda ox: ox.radam(1e-3),
    "adam": lambda ox: ox.adam(1e-3),
    "adamw": lambda ox: ox.adamw(1e-3),
    "MultiSteps": lambda ox: ox.MultiSteps(ox.adam(1e-3), 8),
    "apply_if_finite": lambda ox: ox.apply_if_finite(ox.adam(1e-3), 5),
}


def optimizer(name: str, variant: str) -> Any:
    return OPTIMIZERS[name](safetrain.optax if variant == "safetrain" else optax)


def tree(leaves: int, values: int, seed: int = 0) -> Any:
    return mlp.on_device({f"w{i}": mlp.normal(values, seed=seed + i) for i in range(leaves)})


def updating(name: str, variant: str, leaves: int, steps: int) -> Workload:
    tx, params = optimizer(name, variant), tree(leaves, 1000)
    update = jax.jit(tx.update) if variant == "well" else tx.update
    step = loops.carrying(lambda last, i: update(params, last[1], params), (None, tx.init(params)))
    return Workload(step, steps, check_early=True, warm_up=4)
