"""Calls so small that dispatch is most of their cost."""

import functools
from typing import Any

import flax.linen as nn
import jax

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import mlp

_ADD, _MLP, _DEEP = _SETTINGS = "jit, x + 1", "jit, a small MLP", "inference, 200 leaves"
CASE = Case(
    "Calls where dispatch dominates",
    {"common": "un-jitted", "well": "jax.jit", "safetrain": "safetrain.jit or inference"},
    unit="call",
    settings=_SETTINGS,
    columns=("time", "first"),
    plot=("time",),
    targets=(
        Target("x + 1: at most 1.05x jax.jit's time", "time", 1.05, "well", _ADD),
        Target("Small MLP: at most 1.05x jax.jit's time", "time", 1.05, "well", _MLP),
        Target("200 leaves: 2x jax.jit(model.apply)'s speed", "time", 1 / 2, "well", _DEEP),
    ),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    x = mlp.on_device(mlp.normal(1, 16))
    fn: Any = (lambda params, x: x + 1) if setting == _ADD else mlp.forward
    params: Any = None if setting == _ADD else mlp.on_device(mlp.weights([16, 64, 64, 10]))
    if setting == _DEEP:
        model = nn.Sequential([layer for _ in range(100) for layer in (nn.Dense(16), nn.tanh)])
        layers = {f"layers_{2 * i}": w for i, w in enumerate(mlp.weights([16] * 101))}
        fn, params = model.apply, mlp.on_device({"params": layers})
    if variant == "safetrain" and setting == _DEEP:
        call = safetrain.inference(model, params)
    elif variant == "common":
        call = functools.partial(fn, params)
    else:
        call = functools.partial((jax if variant == "well" else safetrain).jit(fn), params)
    steps = {_ADD: 100_000, _MLP: 50_000, _DEEP: 10_000}[setting]
    if variant == "common":
        steps = 20 if setting == _DEEP else 2000
    return Workload(lambda i: call(x), size.pick(min(steps, 1000), steps))
