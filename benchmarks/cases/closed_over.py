"""The first call of a model whose weights are closed over."""

import functools

import flax.linen as nn
import jax

from benchmarks.spec import Case, Size, Workload, safetrain
from benchmarks.workloads import mlp

CASE = Case(
    "First call of the wide Sequential",
    {
        "common": "jax.jit, weights closed over",
        "well": "jax.jit, weights as arguments",
        "safetrain": "safetrain.inference",
    },
    unit="call",
    columns=("first", "xla", "first_peak", "time"),
    plot=("first", "first_peak"),
    large_arrays=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    model, variables, x = mlp.wide_sequential(nn.Sequential, size.pick(1600, 6400))
    if variant == "safetrain":
        predict = safetrain.inference(model, variables)
    elif variant == "well":
        predict = functools.partial(jax.jit(model.apply), variables)
    else:
        predict = jax.jit(lambda x: model.apply(variables, x))
    return Workload(lambda i: jax.block_until_ready(predict(x)), 40)
