"""What `python -m safetrain` costs a program that has nothing to gain from it."""

from typing import Any

import jax

from benchmarks.spec import Case, Size, Target, Workload, safetrain

_SETTINGS = "small MLP", "small MLP, TrainState", "transformer"
CASE = Case(
    "A well-written loop: one jitted step that donates its state",
    {"well": "python", "safetrain": "python -m safetrain"},
    settings=_SETTINGS,
    columns=("time", "first", "compiles"),
    plot=("time", "first"),
    targets=(
        *(Target(f"{s}: at most 1.03x a step", "time", 1.03, "well", s) for s in _SETTINGS),
        *(Target(f"{s}: at most 1.1x a first call", "first", 1.1, "well", s) for s in _SETTINGS),
    ),
    repeats=5,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    if variant == "safetrain":
        safetrain.install()  # What the flag does before it starts the program.
    import optax
    from flax.training.train_state import TrainState

    from benchmarks.workloads import loops, mlp, transformer

    batch: Any = mlp.on_device(tuple(array[:128] for array in mlp.digits()))
    params, tx = mlp.on_device(mlp.weights([64, 128, 128, 10])), optax.adam(1e-3)
    state: Any
    if setting == "transformer":
        net, numbers = transformer.model("Linen", 0), transformer.draw(0)
        batch = transformer.tokens(8)
        step, state = transformer.step(net, numbers), transformer.first_state(net, numbers)
    elif setting == "small MLP":
        step, state = loops.sgd_step(mlp.loss, tx), loops.first_state(params, tx)
    else:
        step, state = _train_state_step, TrainState.create(apply_fn=mlp.loss, params=params, tx=tx)
    jitted = jax.jit(step, donate_argnums=0)
    stepping = loops.carrying(lambda state, i: jitted(state, batch), jax.block_until_ready(state))
    steps = size.pick(20, 600 if setting == "transformer" else 6000)
    return Workload(stepping, steps, check_early=True, warm_up=20)


def _train_state_step(state: Any, batch: Any) -> Any:
    return state.apply_gradients(grads=jax.grad(state.apply_fn)(state.params, batch))
