"""An NNX residual network of eight repeated blocks, trained on digits."""

from typing import Any

import jax
from sklearn.datasets import load_digits

import safetrain
from safetrain import nnx, optax


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(32, rngs=rngs)
        self.linear = nnx.Linear(32, 32, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.dropout(self.linear(nnx.relu(self.norm(x))))


def loss_fn(model: Any, batch: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()


x, y = load_digits(return_X_y=True)
x, rngs = x / 16, nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(64, 32, rngs=rngs),
    nnx.Repeat(Block, 8, rngs=rngs),
    nnx.Linear(32, 10, rngs=rngs),
)
result = safetrain.fit(loss_fn, model, optax.adamw(3e-3), (x[:1536], y[:1536]), 30, 64)
with safetrain.inference(result.params) as predict:
    accuracy = (predict.batched(x[1536:]).argmax(-1) == y[1536:]).mean()
print(f"test accuracy: {accuracy:.3f}")
