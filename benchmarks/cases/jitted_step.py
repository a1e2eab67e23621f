"""Optimizers inside a jitted step, beside the least that such a step can cost."""

from typing import Any

import jax
import numpy as np
import optax

from benchmarks.spec import Case, Headline, Size, Target, Workload
from benchmarks.workloads import updates

CASE = Case(
    "A jitted optimizer step on 16M parameters",
    {
        "common": "optax",
        "well": "optax, donated",
        "safetrain": "safetrain.optax",
        "safetrain_well": "safetrain.optax, donated",
        "floor": "floor: read and write the same bytes",
    },
    settings=("radam", "MultiSteps"),
    columns=("time", "array_peak", "Temporaries bytes"),
    plot=("time", "array_peak"),
    only={"floor": ("radam",)},
    unchecked=("floor",),
    tolerance=2e-2,
    targets=tuple(
        Target(f"{setting}: {text}", metric, bound, versus, setting, "safetrain_well")
        for setting, text, metric, bound, versus in [
            ("radam", "at most 1x Optax's time", "time", 1, "expert"),
            ("radam", "at most 1.25x the floor's time", "time", 1.25, "floor"),
            ("MultiSteps", "1.5x Optax's speed", "time", 1 / 1.5, "expert"),
            ("MultiSteps", "at most 1x Optax's peak", "array_peak", 1, "expert"),
        ]
    ),
    headline=Headline("Jitted MultiSteps", "MultiSteps", "array_peak"),
    large_arrays=True,
    gib=2,
)
_WINDOW = 8  # MultiSteps', so that each sample has its share of emissions.


def build(variant: str, size: Size, setting: str) -> Workload:
    tx = updates.optimizer(setting, variant)
    params, grads = (updates.tree(16, size.pick(1 << 14, 1 << 20), seed) for seed in (0, 16))

    def step(state: Any, grads: Any) -> Any:
        changes, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], changes), opt_state

    def floor(state: Any, grads: Any) -> Any:
        """Reads the gradient, both moments and the parameter, and writes the last three."""
        params, (adam, rest) = state
        mu, nu = (optax.tree.add(moment, grads) for moment in (adam.mu, adam.nu))
        return optax.tree.add(params, mu, nu), (adam._replace(mu=mu, nu=nu), rest)

    state = params, tx.init(params)
    donated = () if variant in ("common", "safetrain") else 0
    jitted = jax.jit(floor if variant == "floor" else step, donate_argnums=donated)
    compiled = jitted.lower(state, grads).compile()
    analysis: Any = compiled.memory_analysis()
    temporaries = analysis.temp_size_in_bytes
    start, box = np.array(params["w0"][:1000]), [state]

    def window(i: int) -> Any:
        for _ in range(_WINDOW):
            box[0] = jax.block_until_ready(compiled(box[0], grads))
        return box[0]

    return Workload(
        window,
        size.pick(None, 6, 100),
        lambda state: state[0]["w0"][:1000] - start,
        check_early=True,
        extras=lambda: {"Temporaries bytes": temporaries},
        stride=_WINDOW,
    )
