"""Optimizers inside a jitted, donated step, beside the least that such a step can cost."""

from typing import Any

import jax
import optax

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import loops, updates

CASE = Case(
    "A jitted, donated optimizer step on 16M parameters",
    {
        "common": "optax, jitted",
        "well": "optax, jitted and donated",
        "safetrain": "safetrain.optax, jitted and donated",
        "floor": "floor: read and write the same bytes",
    },
    settings=("radam", "MultiSteps"),
    columns=("time", "array_peak", "Temporaries bytes"),
    plot=("time", "array_peak"),
    only={"floor": ("radam",)},
    unchecked=("floor",),
    tolerance=2e-2,
    targets=(
        Target("radam: at most 1x Optax's time", "time", 1, "well", "radam"),
        Target("radam: at most 1.25x the floor's time", "time", 1.25, "floor", "radam"),
        Target("MultiSteps: 1.5x Optax's speed", "time", 1 / 1.5, "well", "MultiSteps"),
        Target("MultiSteps: at most 1x Optax's peak", "array_peak", 1, "well", "MultiSteps"),
    ),
)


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
    jitted = jax.jit(
        floor if variant == "floor" else step, donate_argnums=() if variant == "common" else 0
    )
    compiled = jitted.lower(state, grads).compile()
    advance = loops.carrying(lambda state, i: jax.block_until_ready(compiled(state, grads)), state)
    # A sample is a whole number of MultiSteps' windows of 8, so each has its share of emissions.
    steps = size.pick(160, 160 if setting == "MultiSteps" else 80, 1600)
    analysis: Any = compiled.memory_analysis()
    temporaries = analysis.temp_size_in_bytes
    return Workload(
        advance,
        steps,
        lambda state: state[0],
        warm_up=8,
        extras=lambda: {"Temporaries bytes": temporaries},
    )
