"""One whole fit of an MLP, by `safetrain.fit` and by hand."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from benchmarks.spec import safetrain
from benchmarks.workloads import loops, mlp

VARIANTS = {
    "common": "a jitted loop",
    "well": "a jitted, donated loop",
    "safetrain": "safetrain.fit",
}
_LEAST_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def fitter(variant: str, widths: list[int], epochs: int, batch: int) -> Callable[[Any], Any]:
    """A function from data to trained parameters. The hand loops compile once for all fits."""
    params, tx = mlp.on_device(mlp.weights(widths)), optax.adam(1e-3)
    if variant == "safetrain":
        fit = safetrain.fit
        return lambda data: fit(mlp.loss, params, tx, data, epochs, batch).params
    if variant == "scan":
        scan = loops.scanning(mlp.loss, tx, batch)
        return lambda data: scan(params, data, epochs)
    if variant == "safetrain_step":
        return _stepping(safetrain.train_step(mlp.loss, tx), params, epochs, batch)
    donates = variant != "common"
    step = jax.jit(
        loops.sgd_step(mlp.loss, tx),
        donate_argnums=0 if donates else (),
        compiler_options=_LEAST_MEMORY if variant == "scheduled" else None,
    )
    return lambda data: loops.hand_fit(step, params, tx, data, epochs, batch, donates)


def _stepping(step: Any, params: Any, epochs: int, batch: int) -> Callable[[Any], Any]:
    def fit(data: Any) -> Any:
        state = step.init(params)
        for each in loops.batches(data, epochs, batch):
            state = step(state, each)[0]
        return state.params

    return fit


def summary(params: Any) -> Any:
    """A small result, so that a finished fit's parameters do not count against the next."""
    return jax.block_until_ready(params[-1]["kernel"])
