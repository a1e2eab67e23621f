"""One NNX function, called in each of the ways that Flax offers, and in ours."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from benchmarks.spec import safetrain
from benchmarks.workloads import mlp

VARIANTS = {
    "common": "nnx.jit",
    "well": "nnx.jit_partial",
    "split": "split and merge, flat, with a donated jax.jit",
    "safetrain": "safetrain.nnx.jit",
    "safetrain_donated": "safetrain.nnx.jit, donated",
    "safetrain_tree": "safetrain.nnx.jit, graph=False",
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "safetrain_donated": {"donate_argnums": (0, 1)},
    "safetrain_tree": {"graph": False},
}


class Block(nnx.Module):
    """Four Variables."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(width, width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + nnx.relu(self.norm(self.linear(x)))


def forward(model: Any, x: jax.Array) -> jax.Array:
    return model(x)


def train(model: Any, optimizer: Any, x: jax.Array) -> jax.Array:
    value, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, grads)
    return value


def call(variant: str, trains: bool, blocks: int, width: int, rows: int) -> Callable[[], Any]:
    """A training step with Adam, or a forward call."""
    lib = safetrain.nnx if variant.startswith("safetrain") else nnx
    rngs, x = nnx.Rngs(0), mlp.on_device(mlp.normal(rows, width))
    model = nnx.Sequential(*(Block(width, rngs) for _ in range(blocks)))
    nodes = (model, lib.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)) if trains else (model,)
    jax.block_until_ready(nodes)
    fn: Any = train if trains else forward
    if variant == "well":
        return functools.partial(nnx.jit_partial(fn, *nodes, graph=False), x)
    if variant == "split":
        return functools.partial(_split_and_merged(fn, nodes, trains), x)
    return functools.partial(lib.jit(fn, **_OPTIONS.get(variant, {})), *nodes, x)


def _split_and_merged(fn: Any, nodes: tuple[Any, ...], changes: bool) -> Callable[..., Any]:
    """The state lives in a list of arrays, so the modules themselves go out of date."""
    graph, state = nnx.split(nodes)
    arrays, tree = jax.tree.flatten(state)

    @functools.partial(jax.jit, donate_argnums=0 if changes else ())
    def pure(arrays: list[jax.Array], x: jax.Array) -> Any:
        merged = nnx.merge(graph, tree.unflatten(arrays))
        result = fn(*merged, x)
        return result, jax.tree.leaves(nnx.state(merged)) if changes else None

    def step(x: jax.Array) -> Any:
        result, new = pure(arrays, x)
        if changes:
            arrays[:] = new
        return result

    return step
