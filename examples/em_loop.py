"""EM for a mixture of ten Bernoulli images of digits, with `fit` as the M step.

Every round builds a new loss and optimizer. Only the first compiles, and none keeps memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import safetrain


def log_joint(logits: jax.Array, log_prior: jax.Array, images: Any) -> jax.Array:
    on, off = jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)
    return images @ on.T + (1 - images) @ off.T + log_prior


def expected_loss(log_prior: jax.Array, logits: jax.Array, batch: Any) -> jax.Array:
    images, shares = batch
    return -(shares * log_joint(logits, log_prior, images)).sum(-1).mean()


images = (load_digits().data > 8).astype(np.float32)
logits, log_prior = jnp.asarray(images[:10] * 2 - 1), jnp.full(10, np.log(0.1), jnp.float32)
for round_ in range(10):
    joint = log_joint(logits, log_prior, images)
    print(f"round {round_}: log-likelihood {jax.nn.logsumexp(joint, -1).mean():.3f}")
    shares = jax.nn.softmax(joint)
    log_prior = jnp.log(shares.mean(0))
    loss_fn = functools.partial(expected_loss, log_prior)
    logits = safetrain.fit(loss_fn, logits, optax.adam(0.05), (images, shares), 3, 128).params
