"""A random search over seven numbers. Each trial builds a transformer and trains it 20 steps."""

import functools
from typing import Any

import jax

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import transformer

CASE = Case(
    "A 50-trial search over seven hyperparameters",
    {
        "common": "jax.jit, a new step for each trial",
        "well": "one step, rewritten to take its numbers",
        "safetrain": "safetrain.jit, a new step for each trial",
    },
    unit="trial",
    settings=transformer.LIBRARIES,
    targets=tuple(
        target
        for s in transformer.LIBRARIES
        for target in (
            Target(f"{s}: 0 compiles from the third trial", "compiles", 0, None, s),
            Target(f"{s}: under 0.1 MiB a trial", "rss_slope", 0.1 * 2**20, None, s),
            Target(f"{s}: 8x upstream's speed", "time", 1 / 8, "common", s),
        )
    ),
    repeats=1,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    batch, apply = transformer.tokens(8), transformer.model(setting, 0).apply
    rewritten = jax.jit(functools.partial(transformer.step_on_numbers, apply), donate_argnums=1)

    def trial(i: int) -> Any:
        net, numbers = transformer.model(setting, i), transformer.draw(i)
        step: Any
        if variant == "well":
            step = functools.partial(rewritten, jax.device_put(numbers))
        else:
            jit = safetrain.jit if variant == "safetrain" else jax.jit
            step = jit(transformer.step(net, numbers), donate_argnums=0)
        state = transformer.first_state(net, numbers)
        for _ in range(20):
            state = step(state, batch)
        return state[-1]

    # Each of upstream's trials takes seconds, so it has 12. The second trials are compared.
    return Workload(trial, size.pick(2, 10 if variant == "common" else 48), check_early=True)
