"""Plain MLPs and scikit-learn's digits. Weights come from NumPy, so every JAX gets the same."""

from __future__ import annotations  # This also runs on a JAX without jax.Array.

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def digits() -> tuple[np.ndarray, np.ndarray]:
    """1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak, UCI), in a fixed order."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return (x[order] / 16).astype(np.float32), y[order].astype(np.int32)


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights(widths: Sequence[int], seed: int = 0) -> list[dict[str, np.ndarray]]:
    return [
        {
            "kernel": normal(a, b, seed=seed + i) / np.float32(a**0.5),
            "bias": np.zeros(b, np.float32),
        }
        for i, (a, b) in enumerate(itertools.pairwise(widths))
    ]


def on_device(tree: Any) -> Any:
    return jax.block_until_ready(jax.tree_util.tree_map(jnp.array, tree))


def forward(params: Any, x: Any) -> jax.Array:
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


def cross_entropy(logits: jax.Array, labels: jax.Array | np.ndarray) -> jax.Array:
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1).mean()


def loss(params: Any, batch: Any) -> jax.Array:
    return cross_entropy(forward(params, batch[0]), batch[1])


def wide_sequential(sequential: Any, width: int) -> tuple[Any, Any, jax.Array]:
    """A 728-width-width-1 model of the given class, its variables, and a batch of 5."""
    import flax.linen as nn

    model = sequential([nn.Dense(width), nn.relu, nn.Dense(width), nn.relu, nn.Dense(1)])
    layers = {f"layers_{2 * i}": w for i, w in enumerate(weights([728, width, width, 1]))}
    return model, on_device({"params": layers}), on_device(normal(5, 728, seed=9))
