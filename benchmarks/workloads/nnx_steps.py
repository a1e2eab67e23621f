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
    "donated": "nnx.jit_partial, donated",
    "split": "split and merge, flat, with a donated jax.jit",
    "safetrain": "safetrain.nnx.jit",
    "safetrain_donated": "safetrain.nnx.jit, donated",
    "safetrain_tree": "safetrain.nnx.jit, graph=False",
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "donated": {"donate_argnums": 0},  # To jit_partial, all the bound arguments are one.
    "safetrain_donated": {"donate_argnums": (0, 1)},
    "safetrain_tree": {"graph": False},
}


def only(training: str, forward: str) -> dict[str, tuple[str, ...]]:
    """The variants that have one of the two settings."""
    return {"donated": (training,), "safetrain_donated": (training,), "safetrain_tree": (forward,)}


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


def scanned(fn: Any, nodes: tuple[Any, ...], count: int, *args: Any) -> Any:
    """The last of `count` results of `fn(*nodes, *args)`, in one scan."""
    graph, state = nnx.split(nodes)

    def step(state: Any, _: None) -> Any:
        merged = nnx.merge(graph, state)
        result = fn(*merged, *args)
        return nnx.state(merged), result

    return jax.lax.scan(step, state, length=count)[1][-1]


def call(variant: str, trains: bool, blocks: int, width: int, rows: int) -> Callable[[], Any]:
    """A training step with Adam, or a forward call."""
    lib = safetrain.nnx if variant.startswith("safetrain") else nnx
    rngs, x = nnx.Rngs(0), mlp.on_device(mlp.normal(rows, width))
    model = nnx.Sequential(*(Block(width, rngs) for _ in range(blocks)))
    nodes = (model, lib.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)) if trains else (model,)
    jax.block_until_ready(nodes)
    fn: Any = train if trains else forward
    options = _OPTIONS.get(variant, {})
    if variant in ("well", "donated"):
        return functools.partial(nnx.jit_partial(fn, *nodes, graph=False, **options), x)
    if variant == "split":
        return functools.partial(_split_and_merged(fn, nodes, trains), x)
    return functools.partial(lib.jit(fn, **options), *nodes, x)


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
