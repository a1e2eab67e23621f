import jax
import jax.numpy as jnp
import numpy as np
import optax

from safetrain import fit
from tests.optional_nnx import nnx
from tests.probes import assert_same

_rng = np.random.default_rng(0)
X = _rng.normal(size=(22, 4)).astype("f")
Y = (X @ _rng.normal(size=(4, 4))).astype("f")
DATA = X, Y
ONES = np.ones(8, "f")


def distance(w, batch):
    """The loss of the smallest model: one number."""
    return ((w - batch) ** 2).mean()


def start():
    return {"w": jnp.eye(4), "b": jnp.zeros(4)}


def loss(params, batch):
    return jnp.mean((batch[0] @ params["w"] + params["b"] - batch[1]) ** 2)


def noisy_loss(params, batch, key, train):
    x, y = batch
    return loss(params, (x + 0.1 * jax.random.normal(key, x.shape) * train, y))


def plain(directory, epochs=2, **options):
    call = {"loss_fn": loss, "params": start(), "tx": optax.sgd(0.1), "data": DATA, **options}
    length = {} if "steps" in options else {"epochs": epochs}
    return fit(**call, **length, checkpoint_dir=directory)


class Crash(Exception):
    """Ends a fit as a kill does: nothing more is saved."""


def failing_at(last, error=Crash):
    """An `on_step` that raises at that step."""

    def on_step(step, metrics):
        if step == last:
            raise error

    return on_step


def batches(size):
    return [(X[i : i + size], Y[i : i + size]) for i in range(0, len(X), size)]


def network(seed=0):
    """It has trained weights, statistics and random state."""
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        nnx.BatchNorm(4, rngs=rngs),
        nnx.Dropout(0.2, rngs=rngs),
        nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs),
    )


def module_loss(model, batch):
    return jnp.mean((model(batch[0]) - batch[1]) ** 2)


def assert_identical(a, b):
    assert (a.history, a.steps, a.best_epoch) == (b.history, b.steps, b.best_epoch)
    assert_same(jax.tree.leaves(a.params), jax.tree.leaves(b.params), rtol=0, atol=0)


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
