"""One whole fit of an MLP, by `safetrain.fit` and by hand."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.spec import safetrain
from benchmarks.workloads import loops, mlp

VARIANTS = {
    "common": "a jitted loop",
    "well": "a jitted, donated loop",
    "safetrain": "safetrain.fit",
}


def fitter(variant: str, widths: list[int], epochs: int, batch: int) -> Callable[[Any], Any]:
    """A function from data to trained parameters. The hand loops compile once for all fits."""
    params, tx = mlp.on_device(mlp.weights(widths)), optax.adam(1e-3)
    if variant == "safetrain":
        fit = safetrain.fit
        return lambda data: fit(mlp.loss, params, tx, data, epochs, batch).params
    if variant == "scan":
        return _scanning(params, tx, epochs, batch)
    donates = variant == "well"
    step = jax.jit(loops.sgd_step(mlp.loss, tx), donate_argnums=0 if donates else ())
    return lambda data: loops.hand_fit(step, params, tx, data, epochs, batch, donates)


def _scanning(params: Any, tx: Any, epochs: int, batch: int) -> Callable[[Any], Any]:
    """One dispatch for each epoch, which gathers its batches from data on the device."""
    step = loops.sgd_step(mlp.loss, tx)

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(state: Any, data: Any, order: jax.Array) -> Any:
        def on_rows(state: Any, rows: jax.Array) -> Any:
            return step(state, tuple(array[rows] for array in data)), None

        whole = len(order) // batch * batch
        state = jax.lax.scan(on_rows, state, order[:whole].reshape(-1, batch))[0]
        return state if whole == len(order) else on_rows(state, order[whole:])[0]

    def fit(data: Any) -> Any:
        state, data = loops.first_state(jax.tree.map(jnp.copy, params), tx), jax.device_put(data)
        for i in range(epochs):
            state = epoch(state, data, loops.shuffled(len(data[0]), i))
        return state[0]

    return fit


def summary(params: Any) -> Any:
    """A small result, so that a finished fit's parameters do not count against the next."""
    return jax.block_until_ready(params[-1]["kernel"])
