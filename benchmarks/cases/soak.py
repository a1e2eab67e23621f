"""Long runs, in which even a small leak shows."""

from typing import Any

import jax
import numpy as np
import optax

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import mlp, updates

_SETTINGS = "radam", "MultiSteps", "apply_if_finite", "predictions", "fits"
CASE = Case(
    "100,000 un-jitted steps or predictions, and 1,000 fits",
    {"common": "optax, un-jitted", "safetrain": "safetrain"},
    settings=_SETTINGS,
    columns=("time", "compiles", "rss_growth", "live_growth"),
    only={"common": ("apply_if_finite",)},
    seconds=600,
    repeats=1,
    side_by_side=True,
    targets=(
        *(
            Target(f"{s}: under 16 MiB of growth", "rss_growth", 16 << 20, None, s)
            for s in _SETTINGS
        ),
        *(Target(f"{s}: 0 bytes on the device", "live_growth", 0, None, s) for s in _SETTINGS),
    ),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    steps = size.pick(1000, 100_000)
    if setting in updates.OPTIMIZERS:
        # On the CPU, upstream is given the few thousand steps that it needs to crash.
        steps = size.pick(20, 4000, 1000) if variant == "common" else steps
        return updates.updating(setting, variant, 2, steps)
    x, y = mlp.digits()
    params = mlp.on_device(mlp.weights([64, 32, 10]))
    if setting == "predictions":
        predict = safetrain.inference(mlp.forward, params)
        return Workload(lambda i: predict.batched(x[: 1 + i * 7 % 150], 64), steps, warm_up=150)

    def fit(i: int) -> Any:
        scale = jax.device_put(np.float32(1 + i % 3))

        def loss(params: Any, batch: Any) -> jax.Array:
            return scale * mlp.loss(params, batch)

        return safetrain.fit(
            loss, params, optax.adam(1e-3), (x[:256], y[:256]), 1, 64, to_host=True
        ).params

    return Workload(fit, steps // 100, warm_up=10)
