"""Fits of 625 MLPs with the same weights and other activations, so that no program is another's."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.spec import safetrain
from benchmarks.workloads import loops, mlp

_ACTIVATIONS: list[Any] = [jax.nn.relu, jax.nn.gelu, jax.nn.silu, jax.nn.elu, jnp.tanh]
_CHOICES = list(itertools.product(_ACTIVATIONS, repeat=4))


def _loss(architecture: int) -> Callable[[Any, Any], jax.Array]:
    def loss(params: Any, batch: Any) -> jax.Array:
        x = batch[0]
        for layer, activation in zip(params[:-1], _CHOICES[architecture], strict=True):
            x = activation(x @ layer["kernel"] + layer["bias"])
        return mlp.cross_entropy(x @ params[-1]["kernel"] + params[-1]["bias"], batch[1])

    return loss


def fitter(variant: str) -> Callable[[int], Any]:
    """Fits an architecture, by its number. "well" and "scan" keep what they have jitted."""
    data = tuple(array[:512] for array in mlp.digits())
    start = mlp.on_device(mlp.weights([64, 32, 32, 32, 32, 10]))
    steps: dict[int, Any] = {}

    def fit(architecture: int) -> Any:
        loss, tx = _loss(architecture), optax.adam(1e-3)
        if variant == "safetrain":
            return safetrain.fit(loss, start, tx, data, 2, 64).params[-1]
        if variant == "scan":
            if architecture not in steps:
                steps[architecture] = loops.scanning(loss, tx, 64)
            return steps[architecture](start, data, 2)[-1]
        step = jax.jit(loops.sgd_step(loss, tx), donate_argnums=0)
        if variant == "well":
            step = steps.setdefault(architecture, step)
        return loops.hand_fit(step, start, tx, data, 2, 64, True)[-1]

    return fit
