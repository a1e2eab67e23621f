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
        "safetrain": "safetrain.optax.lbfgs, un-jitted",
    },
    targets=(Target("0 compiles a step", "compiles", 0),),
    tolerance=2e-2,
    repeats=2,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    x, y = mlp.digits()
    batches = mlp.on_device([(x[i : i + 1500], y[i : i + 1500]) for i in range(0, 280, 20)])
    tx = (safetrain.optax if variant == "safetrain" else optax).lbfgs()

    def step(state: Any, batch: Any) -> Any:
        def value_fn(params: Any) -> jax.Array:
            return mlp.loss(params, batch)

        params, opt_state, _ = state
        value, grad = jax.value_and_grad(value_fn)(params)
        updates, opt_state = tx.update(
            grad, opt_state, params, value=value, grad=grad, value_fn=value_fn
        )
        return optax.apply_updates(params, updates), opt_state, value

    state = loops.first_state(mlp.on_device(mlp.weights([64, 10])), tx)
    run = jax.jit(step, donate_argnums=0) if variant == "well" else step
    advance = loops.carrying(
        lambda state, i: run(state, batches[i % 14]), jax.tree.map(jax.numpy.copy, state)
    )
    return Workload(advance, size.pick(4, 10), lambda state: state[2], warm_up=3)
