"""Training loops as users write them."""

from __future__ import annotations  # This also runs on a JAX without jax.Array.

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.spec import Unavailable


def carrying(fn: Callable[[Any, int], Any], state: Any) -> Callable[[int], Any]:
    """A step that replaces its state with `fn(state, i)`, and returns it."""
    box = [state]

    def step(i: int) -> Any:
        box[0] = fn(box[0], i)
        return box[0]

    return step


def sgd_step(loss: Callable[..., Any], tx: Any) -> Callable[..., Any]:
    """`((params, opt_state, loss), *batch) -> the same`, un-jitted."""

    def step(state: Any, *batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(state[0], *batch)
        updates, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state, value

    return step


def first_state(params: Any, tx: Any) -> Any:
    return params, tx.init(params), jnp.zeros(())


def shuffled(examples: int, epoch: int) -> np.ndarray:
    """`fit`'s order."""
    return np.random.default_rng((0, epoch)).permutation(examples)


def hand_fit(
    step: Any, params: Any, tx: Any, data: Any, epochs: int, size: int, donates: bool, *more: Any
) -> Any:
    """A shuffled loop over `step`, in `fit`'s order, that never waits for the device."""
    state = first_state(jax.tree.map(jnp.copy, params) if donates else params, tx)
    for epoch in range(epochs):
        order = shuffled(len(data[0]), epoch)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            state = step(state, tuple(array[rows] for array in data), *more)
    return state[0]


def keras_fit(layers: Any, data: Any, epochs: int, size: int) -> Callable[[], Any]:
    """Builds the MLP with weights `layers` in Keras 3. Each call of the result trains it."""
    os.environ.setdefault("KERAS_BACKEND", "jax")
    try:
        import keras
    except ImportError:
        raise Unavailable("Keras is not installed") from None
    dense = [
        keras.layers.Dense(len(w["bias"]), None if w is layers[-1] else "relu") for w in layers
    ]
    model = keras.Sequential([keras.Input(data[0].shape[1:]), *dense])
    model.set_weights([np.asarray(w[name]) for w in layers for name in ("kernel", "bias")])
    model.compile(keras.optimizers.Adam(1e-3), keras.losses.SparseCategoricalCrossentropy(True))

    def train() -> Any:
        model.fit(*data, batch_size=size, epochs=epochs, verbose=0)
        return model.get_weights()

    return train
