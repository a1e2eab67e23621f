"""Training loops as users write them."""

from __future__ import annotations  # This also runs on a JAX without jax.Array.

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.spec import Unavailable, safetrain


def carrying(fn: Callable[[Any, int], Any], state: Any) -> Callable[[int], Any]:
    """A step that replaces its state with `fn(state, i)`, and returns it."""
    box = [state]

    def step(i: int) -> Any:
        box[0] = fn(box[0], i)
        return box[0]

    return step


def jit_for(variant: str) -> Callable[..., Any]:
    return safetrain.jit if variant.startswith("safetrain") else jax.jit


def is_unjitted(variant: str) -> bool:
    """In a case about un-jitted code, whether this is the common form or its twin on safetrain."""
    return variant in ("common", "safetrain")


def jitted(variant: str, step: Callable[..., Any]) -> Callable[..., Any]:
    """`step(state, ...)` as a variant of such a case runs it."""
    if is_unjitted(variant):
        return step
    return jit_for(variant)(step, donate_argnums=() if variant == "undonated" else 0)


def repeated(step: Callable[[Any], Any], state: Any, count: int) -> Any:
    """`count` steps in one scan."""
    return jax.lax.scan(lambda state, _: (step(state), None), state, length=count)[0]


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


def batches(data: Any, epochs: int, size: int) -> Iterator[Any]:
    for epoch in range(epochs):
        order = shuffled(len(data[0]), epoch)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            yield tuple(array[rows] for array in data)


def hand_fit(
    step: Any, params: Any, tx: Any, data: Any, epochs: int, size: int, donates: bool, *more: Any
) -> Any:
    """A shuffled loop over `step`, in `fit`'s order, that never waits for the device."""
    state = first_state(jax.tree.map(jnp.copy, params) if donates else params, tx)
    for batch in batches(data, epochs, size):
        state = step(state, batch, *more)
    return state[0]


def scanning(loss: Callable[..., Any], tx: Any, size: int) -> Callable[..., Any]:
    """`(params, data, epochs, *more) -> params`, by one scan an epoch over data on the device."""
    step = sgd_step(loss, tx)

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(state: Any, data: Any, order: jax.Array, *more: Any) -> Any:
        def on_rows(state: Any, rows: jax.Array) -> Any:
            return step(state, tuple(array[rows] for array in data), *more), None

        whole = len(order) // size * size
        state = jax.lax.scan(on_rows, state, order[:whole].reshape(-1, size))[0]
        return state if whole == len(order) else on_rows(state, order[whole:])[0]

    start = jax.jit(lambda params: first_state(jax.tree.map(jnp.copy, params), tx))

    def fit(params: Any, data: Any, epochs: int, *more: Any) -> Any:
        state, data = start(params), jax.device_put(data)
        for i in range(epochs):
            state = epoch(state, data, shuffled(len(data[0]), i), *more)
        return state[0]

    return fit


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
