"""A scoring service that is never given padded input."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import loops, mlp

_NEVER, _EPOCHS = _SETTINGS = "3,000 lengths, once each", "400 lengths, in three epochs"
CASE = Case(
    "Scoring batches of many lengths",
    {
        "common": "jax.jit, on each length",
        "well": "jax.jit, padded by hand to powers of two",
        "safetrain": "safetrain.jit, on each length",
    },
    unit="request",
    settings=_SETTINGS,
    columns=("time", "all_compiles", "kept", "rss_growth"),
    targets=(
        Target("The last 1,000 keep under 15% of upstream's", "kept", 0.15, "common", _NEVER),
        Target("400 lengths compile once each", "all_compiles", 400, None, _EPOCHS),
    ),
    repeats=1,
    seconds=900,
    side_by_side=True,
    gib=4,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    lengths, epochs = (size.pick(30, 3000), 1) if setting == _NEVER else (size.pick(10, 400), 3)
    rows, weights = mlp.normal(lengths, 16), mlp.on_device(mlp.weights([16, 32, 1]))
    score = loops.jit_for(variant)(lambda w, x: jnp.tanh(mlp.forward(w, x))[:, 0])

    def serve(i: int) -> Any:
        request = rows[: (length := i % lengths + 1)]
        if variant == "well":
            request = np.pad(request, ((0, (1 << length.bit_length()) - length), (0, 0)))
        return np.asarray(score(weights, request))[:length]

    # What is kept is read over the second half of the timed requests, so over the last third.
    third = lengths * epochs // 3
    return Workload(serve, 2 * third, warm_up=third)
