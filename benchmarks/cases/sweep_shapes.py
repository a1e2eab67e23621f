"""A random search of 20 trials over a rate, three widths and three batch sizes, in one process."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import loops, mlp

_COMPILES = "Compiles of the step"
CASE = Case(
    "A search over a rate and nine shapes",
    {
        "common": "jax.jit, a new step for each trial",
        "well": "jax.jit, one step that takes the rate as an argument",
        "safetrain": "safetrain.jit, a new step for each trial",
    },
    unit="trial",
    columns=("time", _COMPILES),
    plot=("time", _COMPILES),
    targets=(Target("At most 10 compiles in 20 trials", _COMPILES, 10),),
    side_by_side=True,
)


def train_step(rate: Any, state: Any, x: jax.Array) -> Any:
    weights, opt_state = state
    grads = jax.grad(lambda weights: jnp.mean(mlp.forward(weights, x) ** 2))(weights)
    updates, opt_state = optax.adam(rate).update(grads, opt_state)
    return optax.apply_updates(weights, updates), opt_state


def build(variant: str, size: Size, setting: str) -> Workload:
    rng, jit, compiled = np.random.default_rng(0), loops.jit_for(variant), list[str]()
    shapes = list(itertools.product((32, 64, 128), (16, 32, 64)))
    order = rng.permutation([*range(9), *rng.integers(9, size=11)])  # Each shape is drawn.
    rates, on_rate = (10 ** rng.uniform(-4, -2, 20)).tolist(), jit(train_step)

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event.endswith("backend_compile_duration") and "train_step" in str(details["fun_name"]):
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)

    def trial(i: int) -> Any:
        def new_train_step(state: Any, x: jax.Array) -> Any:
            return train_step(rates[i], state, x)

        width, rows = shapes[order[i]]
        weights, x = mlp.on_device(mlp.weights([16, width, width, 1])), mlp.normal(rows, 16)
        state, step = (weights, optax.adam(1).init(weights)), jit(new_train_step)
        for _ in range(20):
            state = on_rate(rates[i], state, x) if variant == "well" else step(state, x)
        return state[0]

    return Workload(trial, 18, extras=lambda: {_COMPILES: len(compiled)})
