"""What the step of `sweep_numbers` costs once its numbers have become arguments."""

import jax

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import loops, transformer

CASE = Case(
    "A transformer's step, with its numbers as arguments",
    {"well": "jax.jit, with literals", "safetrain": "safetrain.jit, after a trial with others"},
    columns=("time", "compiles"),
    plot=("time",),
    targets=(Target("At most 1.03x the time with literals", "time", 1.03, "well"),),
    repeats=5,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    jit, batch = safetrain.jit if variant == "safetrain" else jax.jit, transformer.tokens(8)
    for trial in range(2):
        net, numbers = transformer.model("Linen", trial), transformer.draw(trial)
        step = jit(transformer.step(net, numbers), donate_argnums=0)
        state = step(transformer.first_state(net, numbers), batch)
    stepping = loops.carrying(lambda state, i: step(state, batch), state)
    steps = size.pick(20, 2000)
    return Workload(stepping, steps, lambda state: state[-1], check_early=True, warm_up=20)
