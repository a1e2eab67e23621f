"""A call's cost must not depend on how many objects the rest of the program holds."""

import gc
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import mlp

_SMALL, _LARGE = _SETTINGS = "no other objects", "3 million objects"
CASE = Case(
    "nnx.jit, given a module with a new lambda over 256 KiB in each call",
    {"common": "nnx.jit", "safetrain": "safetrain.nnx.jit"},
    unit="call",
    settings=_SETTINGS,
    columns=("time", "compiles", "kept", "array_peak"),
    plot=("time",),
    targets=(
        Target("3 million objects: at most 1.2x nnx.jit's time", "time", 1.2, "common", _LARGE),
        Target("At most 1.2x our time without them", "time", 1.2, f"{_SMALL}:safetrain", _LARGE),
    ),
)
_heap: list[list[int]] = []


class Shifted(nnx.Module):
    def __init__(self, shift: Callable[[jax.Array], jax.Array]) -> None:
        self.shift = shift


def build(variant: str, size: Size, setting: str) -> Workload:
    _heap.extend([i] for i in range(size.pick(1000, 3_000_000) * (setting == _LARGE)))
    gc.collect()
    lib = safetrain.nnx if variant == "safetrain" else nnx
    forward, x = lib.jit(lambda model, x: model.shift(x)), mlp.on_device(mlp.normal(16))

    def step(i: int) -> jax.Array:
        table = jax.device_put(np.full(1 << 16, i, np.float32))
        return forward(Shifted(lambda x: x + table.mean()), x)

    # Enough calls that a sample has its share of full collections.
    return Workload(step, size.pick(4, 40 if variant == "common" else 2000), check_early=True)
