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
        "by_hand": "two donated jits: accumulate, or apply",
        "safetrain": "safetrain.optax",
        "safetrain_well": "safetrain.optax, donated",
        "floor": "floor: read and write the same bytes",
    },
    settings=("radam", "MultiSteps"),
    columns=("time", "array_peak", "Temporaries bytes"),
    plot=("time", "array_peak"),
    only={"by_hand": ("MultiSteps",)},
    unchecked=("floor",),
    tolerance=2e-2,
    targets=tuple(
        Target(f"{setting}: {text}", metric, bound, versus, setting, "safetrain_well")
        for setting, text, metric, bound, versus in [
            ("radam", "at most 1x Optax's time", "time", 1, "expert"),
            ("radam", "at most 1.25x the floor's time", "time", 1.25, "floor"),
            ("MultiSteps", "1.5x undonated Optax's speed", "time", 1 / 1.5, "common"),
            ("MultiSteps", "1.5x donated Optax's speed", "time", 1 / 1.5, "well"),
            ("MultiSteps", "at most 1x the expert's time", "time", 1, "expert"),
            ("MultiSteps", "at most 1.1x the floor's time", "time", 1.1, "floor"),
            ("MultiSteps", "at most 1x Optax's peak", "array_peak", 1, "well"),
        ]
    ),
    headline=Headline("Accumulating with MultiSteps", "MultiSteps", "array_peak"),
    large_arrays=True,
    gib=2,
)
_WINDOW = 8  # MultiSteps', so that each sample has its share of emissions.


def _whole_steps(variant: str, setting: str) -> tuple[Any, list[Any]]:
    """The optimizer's `init`, and a window of functions from `(state, grads)` to the next state."""
    tx = updates.optimizer(setting, variant)

    def step(state: Any, grads: Any) -> Any:
        changes, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], changes), opt_state

    def floor(state: Any, grads: Any) -> Any:
        """Reads the gradient, both moments and the parameter, and writes the last three."""
        params, (adam, rest) = state
        mu, nu = (optax.tree.add(moment, grads) for moment in (adam.mu, adam.nu))
        return optax.tree.add(params, mu, nu), (adam._replace(mu=mu, nu=nu), rest)

    return tx.init, [floor if variant == "floor" else step] * _WINDOW


def _by_hand(adds_zeros: bool = False) -> tuple[Any, list[Any]]:
    """The same for a loop that counts in Python, and so leaves the parameters alone until then.

    Args:
        adds_zeros: Add an update of zero in each other step, as `optax.apply_updates` does after
            any `MultiSteps`. XLA is kept from seeing that it is zero.
    """
    adam = updates.optimizer("adam", "by_hand")

    def accumulate(state: Any, grads: Any) -> Any:
        return state[0], (state[1][0], optax.tree.add(state[1][1], grads))

    def apply(state: Any, grads: Any) -> Any:
        params, (opt_state, total) = accumulate(state, grads)
        changes, opt_state = adam.update(optax.tree.scale(1 / _WINDOW, total), opt_state)
        return optax.apply_updates(params, changes), (opt_state, optax.tree.zeros_like(total))

    def accumulate_and_add(state: Any, grads: Any) -> Any:
        params, rest = accumulate(state, grads)
        zero = jax.numpy.where(rest[0][0].count < 0, 1.0, 0.0)
        return jax.tree.map(lambda x: x + zero, params), rest

    def init(params: Any) -> Any:
        return adam.init(params), optax.tree.zeros_like(params)

    return init, [accumulate_and_add if adds_zeros else accumulate] * (_WINDOW - 1) + [apply]


def build(variant: str, size: Size, setting: str) -> Workload:
    is_by_hand = setting == "MultiSteps" and variant in ("by_hand", "floor")
    init, steps = _by_hand(variant == "floor") if is_by_hand else _whole_steps(variant, setting)
    params, grads = (updates.tree(16, size.pick(1 << 14, 1 << 20), seed) for seed in (0, 16))
    start, box = np.array(params["w0"][:1000]), [(params, init(params))]
    donated = () if variant in ("common", "safetrain") else 0
    compiled: dict[Any, Any] = {
        step: jax.jit(step, donate_argnums=donated).lower(box[0], grads).compile()
        for step in set(steps)
    }
    temporaries = max(each.memory_analysis().temp_size_in_bytes for each in compiled.values())

    def window(i: int) -> Any:
        for step in steps:
            box[0] = jax.block_until_ready(compiled[step](box[0], grads))
        return box[0][0]["w0"]

    return Workload(
        window,
        size.pick(None, 6, 100),
        lambda weights: weights[:1000] - start,
        check_early=True,
        extras=lambda: {"Temporaries bytes": temporaries},
        stride=_WINDOW,
    )
