"""A Linen CNN with BatchNorm and dropout, trained on digits with early stopping."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
from sklearn.datasets import load_digits

import safetrain
from safetrain import optax


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for channels in (16, 32):
            x = nn.Conv(channels, (3, 3))(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(10)(x)


def loss_fn(params: Any, batch: Any, state: Any, key: jax.Array, train: bool) -> Any:
    x, y = batch
    logits, state = CNN().apply(
        {"params": params, **state}, x, train, rngs={"dropout": key}, mutable="batch_stats"
    )
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return loss, state, {"accuracy": logits.argmax(-1) == y}


digits = load_digits()
x, y = (digits.images[..., None] / 16).astype(np.float32), digits.target
variables = dict(jax.jit(CNN().init, static_argnums=2)(jax.random.key(0), x[:1], False))
result = safetrain.fit(
    loss_fn,
    variables.pop("params"),
    safetrain.radam(3e-3, b2=0.99),
    (x[:1280], y[:1280]),
    epochs=20,
    batch_size=64,
    model_state=variables,
    validation_data=(x[1280:1536], y[1280:1536]),
    patience=3,
)
trained = {"params": result.params, **result.model_state}
with safetrain.inference(CNN(), trained, train=False) as predict:
    accuracy = (predict.batched(x[1536:]).argmax(-1) == y[1536:]).mean()
print(f"test accuracy: {accuracy:.3f}")
