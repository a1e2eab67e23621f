"""L-BFGS, whose line search gets a fresh `value_fn` over a new batch on each step."""

from typing import Any

import jax
import optax

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import loops, mlp

CASE = Case(
    "L-BFGS on a logistic regression of digits",
    {
        "common": "optax.lbfgs, un-jitted",
        "well": "optax.lbfgs, jitted and donated",
        "undonated": "optax.lbfgs, jitted",
        "safetrain": "safetrain.optax.lbfgs, un-jitted",
        "safetrain_well": "safetrain.optax.lbfgs, jitted and donated",
    },
    targets=(Target("0 compiles a step", "compiles", 0),),
    tolerance=2e-2,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    x, y = mlp.digits()
    batches = mlp.on_device([(x[i : i + 1500], y[i : i + 1500]) for i in range(0, 100, 20)])
    tx = (safetrain.optax if variant.startswith("safetrain") else optax).lbfgs()

    def step(state: Any, batch: Any) -> Any:
        def value_fn(params: Any) -> jax.Array:
            return mlp.loss(params, batch)

        params, opt_state, _ = state
        value, grad = jax.value_and_grad(value_fn)(params)
        updates, opt_state = tx.update(
            grad, opt_state, params, value=value, grad=grad, value_fn=value_fn
        )
        return optax.apply_updates(params, updates), opt_state, value

    first = loops.first_state(mlp.on_device(mlp.weights([64, 10])), tx)
    run = loops.jitted(variant, step)
    copy = jax.jit(lambda tree: jax.tree.map(jax.numpy.copy, tree))

    def descend(i: int) -> Any:
        """From the start each time, since a search takes more trials as it nears the minimum."""
        state = copy(first)
        for batch in batches:
            state = run(state, batch)
        return state[2]

    steps = 2 if variant == "common" else None
    return Workload(descend, steps, check_early=True, stride=len(batches))
