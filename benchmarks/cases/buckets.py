"""A transformer that serves one request of each length, in random order."""

from typing import Any

import jax
import numpy as np

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import transformer

CASE = Case(
    "Serving lengths from 1 to 512",
    {
        "common": "jax.jit, on each length",
        "well": "jax.jit, padded by hand to powers of two",
        "safetrain": "safetrain.inference and pad_to_bucket",
    },
    unit="request",
    columns=("time", "all_compiles", "rss_growth"),
    targets=(Target("At most 12 compiles", "all_compiles", 12),),
    repeats=1,
    seconds=600,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    rng, longest = np.random.default_rng(0), size.pick(8, 512)
    lengths = rng.permutation(longest) + 1
    requests = [rng.integers(transformer.VOCABULARY, size=n, dtype=np.int32) for n in lengths]
    net, variables = transformer.LinenModel(), transformer.model("Linen", 0).params
    jitted = jax.jit(net.apply)
    predict = safetrain.inference(net, variables) if variant == "safetrain" else None

    def serve(i: int) -> Any:
        """The model is causal, so padding at the end changes nothing before it."""
        request = requests[i]
        if predict is not None:
            padded, mask = safetrain.pad_to_bucket([request])
            return np.asarray(predict(padded))[mask][-1]
        length = len(request)
        if variant == "well":
            request = np.pad(request, (0, max(8, 1 << (length - 1).bit_length()) - length))
        return np.asarray(jitted(variables, request[None]))[0, length - 1]

    return Workload(serve, longest - 2, check_early=True)
