"""What the step of `sweep_numbers` costs with every eligible number as an argument."""

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import loops, transformer

_ROWS = {"8 sequences": 8, "128 sequences": 128}
CASE = Case(
    'A transformer\'s step, with `share_numbers="always"`',
    {"well": "jax.jit, with literals", "safetrain": 'safetrain.jit, share_numbers="always"'},
    settings=tuple(_ROWS),
    columns=("time", "compiles"),
    plot=("time",),
    targets=tuple(
        Target(f"{s}: at most 1.05x the time with literals", "time", 1.05, "well", s) for s in _ROWS
    ),
    repeats=5,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    if variant == "safetrain":
        safetrain.configure_cache(share_numbers="always")
    net, numbers = transformer.model("Linen", 0), transformer.draw(0)
    step = loops.jit_for(variant)(transformer.step(net, numbers), donate_argnums=0)
    batch, state = transformer.tokens(_ROWS[setting]), transformer.first_state(net, numbers)
    stepping = loops.carrying(lambda state, i: step(state, batch), state)
    steps = size.pick(20, 16_000 // _ROWS[setting] + 200)
    return Workload(stepping, steps, lambda state: state[-1], check_early=True, warm_up=20)
