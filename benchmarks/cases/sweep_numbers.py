"""A random search over seven numbers. Each trial builds a transformer and trains it 20 steps."""

from typing import Any

import jax
import numpy as np

from benchmarks.spec import Case, Headline, Size, Target, Workload
from benchmarks.workloads import loops, transformer

CASE = Case(
    "A search over seven hyperparameters",
    {
        "common": "jax.jit, a new step for each trial",
        "well": "jax.jit, the whole trial rewritten as one scan",
        "safetrain": "safetrain.jit, a new step for each trial",
        "safetrain_well": "safetrain.jit, the whole trial rewritten as one scan",
    },
    unit="trial",
    settings=transformer.LIBRARIES,
    targets=tuple(
        target
        for s in transformer.LIBRARIES
        for target in (
            Target(f"{s}: 0 compiles from the third trial", "compiles", 0, None, s),
            Target(f"{s}: under 0.1 MiB a trial", "kept", 0.1 * 2**20, None, s),
            Target(f"{s}: 8x upstream's speed", "time", 1 / 8, "common", s),
        )
    ),
    repeats=1,
    tolerance=1e-2,
    side_by_side=True,
    in_quick=True,
    headline=Headline("Sweeping seven hyperparameters", "Linen"),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    batch, jit = transformer.tokens(8), loops.jit_for(variant)
    library = "Linen MLP" if size.quick and setting == "Linen" else setting
    is_rewritten = variant in ("well", "safetrain_well")

    @jit
    def whole_trial(seed: Any, numbers: transformer.Numbers) -> Any:
        net = transformer.model(library, seed)
        state = transformer.first_state(net, transformer.draw(0))  # It holds none of the numbers.
        return loops.repeated(
            lambda state: transformer.step_on_numbers(net.apply, numbers, state, batch), state, 20
        )

    def trial(i: int) -> Any:
        numbers = transformer.draw(i)
        if is_rewritten:
            return whole_trial(i, numbers)
        net = transformer.model(library, i)
        step = jit(transformer.step(net, numbers), donate_argnums=0)
        state = transformer.first_state(net, numbers)
        for _ in range(20):
            state = step(state, batch)
        return state

    def check(state: Any) -> Any:
        """The second trial's loss, and how far its weights have moved."""
        if is_rewritten:
            start = whole_trial(1, transformer.draw(1)._replace(peak=0.0))[0]
        else:
            start = transformer.model(library, 1).params
        moved = jax.tree.map(np.subtract, jax.device_get(state[0]), jax.device_get(start))
        return state[-1], np.linalg.norm(np.concatenate(jax.tree.leaves(moved), axis=None))

    steps = None if is_rewritten else size.pick(12, 20, 12)
    return Workload(trial, steps, check, check_early=True)
