import jax
import jax.numpy as jnp
import numpy as np

_rng = np.random.default_rng(0)
X = _rng.normal(size=(22, 4)).astype("f")
Y = (X @ _rng.normal(size=(4, 4))).astype("f")
DATA = X, Y


def start():
    return {"w": jnp.eye(4), "b": jnp.zeros(4)}


def loss(params, batch):
    return jnp.mean((batch[0] @ params["w"] + params["b"] - batch[1]) ** 2)


def noisy_loss(params, batch, key, train):
    x, y = batch
    return loss(params, (x + 0.1 * jax.random.normal(key, x.shape) * train, y))


def batches(size):
    return [(X[i : i + size], Y[i : i + size]) for i in range(0, len(X), size)]
