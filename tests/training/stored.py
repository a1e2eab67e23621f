"""Fits whose checkpoints are stored beside this file. `stored.py DIRECTORY` writes them."""

import sys
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
import optax

from safetrain import fit
from tests.training.common import DATA, loss, module_loss, network, start


def _counting_loss(params, batch, state):
    return loss(params, (batch[0][:, params["columns"]], batch[1])), {"seen": state["seen"] + 1}


def _loss_in_a_dict(params, batch):
    return module_loss(params["net"], batch)


def calls():
    odd = {**start(), "columns": jnp.arange(4)[::-1], "empty": jnp.zeros((0, 3))}
    stopping = {"validation_data": DATA, "patience": 9}
    return {
        "module": {"loss_fn": module_loss, "params": network(), **stopping},
        "state": {"loss_fn": _counting_loss, "params": odd, "model_state": {"seen": 0}},
        "module in a dict": {"loss_fn": _loss_in_a_dict, "params": {"net": network()}},
        "past its best": {"loss_fn": loss, "params": start(), **stopping, "min_delta": 99.0},
    }


def traces_as_when_stored():
    """If so, a finished run must still be known for its own, whatever safetrain has changed."""
    return (jax.__version__, flax.__version__, optax.__version__) == ("0.12.1", "0.12.12", "0.2.9")


def run(name, epochs, **options):
    return fit(**calls()[name], tx=optax.adam(0.05), data=DATA, epochs=epochs, **options)


if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")  # As in the tests.
    for name in calls():
        run(name, 2, checkpoint_dir=Path(sys.argv[1], name))
