"""What `python -m safetrain` costs un-jitted code that has nothing to gain from it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import mlp


def _loss(x: jax.Array) -> jax.Array:
    return (jnp.tanh(x * x + x) ** 2).sum()


def _decay(carry: jax.Array, _: None) -> tuple[jax.Array, None]:
    return 0.9 * carry, None


# Each with its number of timed calls. The power is the one operation that passes through our code.
_CALLS: dict[str, tuple[Callable[[jax.Array], Any], int]] = {
    "jnp.tanh": (jnp.tanh, 100_000),
    "x ** 2": (lambda x: x**2, 30_000),
    "grad of five operations": (lambda x: jax.grad(_loss)(x), 1000),
    "scan of one function": (lambda x: jax.lax.scan(_decay, x, length=4)[0], 6000),
}
CASE = Case(
    "Un-jitted operations on a small array",
    {"well": "python", "safetrain": "python -m safetrain"},
    unit="call",
    settings=tuple(_CALLS),
    columns=("time", "compiles"),
    plot=("time",),
    targets=tuple(
        Target(f"{name}: at most 1.03x a call", "time", 1.03, "well", name)
        for name in list(_CALLS)[:3]
    ),
    repeats=5,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    if variant == "safetrain":
        safetrain.install()  # What the flag does before it starts the program.
    x, (call, steps) = mlp.on_device(mlp.normal(16)), _CALLS[setting]
    return Workload(lambda i: call(x), size.pick(steps // 50, steps))
