"""What `released_c548718.pickle` holds: `build()`, as pickled by that commit on jax 0.10.2."""

import flax.linen as nn
import numpy as np

import safetrain
from safetrain import optax

PARAMS = {"params": {"layers_0": {"bias": np.zeros(2, "f"), "kernel": np.ones((3, 2), "f")}}}


def schedule(step):
    return 0.5**step


def no_state(params):
    return ()


def halve(updates, state, params=None):
    return optax.tree.scale(0.5, updates), state


def build():
    decay = optax.cosine_decay_schedule(0.1, 10)
    model = safetrain.Sequential([nn.Dense(2, kernel_init=nn.initializers.zeros)])
    return {
        "plain": {
            "chain": optax.chain(optax.clip(1.0), optax.adamw(decay)),
            "radam": safetrain.radam(0.1, b2=0.99),
            "accumulating": optax.MultiSteps(optax.sgd(np.array(0.1, "f")), 1),
            "injected": optax.inject_hyperparams(optax.adam)(0.1),
        },
        "with callables": {
            "schedule": optax.sgd(schedule),
            "compile_once": safetrain.compile_once(optax.GradientTransformation(no_state, halve)),
        },
        "states": [
            safetrain.TrainState.create(apply_fn=model.apply, params=PARAMS, tx=tx)
            for tx in (optax.adam(decay), optax.GradientTransformation(no_state, halve))
        ],
        "result": safetrain.FitResult(PARAMS, {"loss": [1.0]}, steps=1),
    }
