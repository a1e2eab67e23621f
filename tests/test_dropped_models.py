"""Nothing keeps a dropped model, or what its static fields capture."""

import contextlib
import gc
import weakref
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import safetrain
from tests.probes import installed

DATA = np.ones(8, "f")


class Model(eqx.Module):
    w: jax.Array
    act: Callable = eqx.field(static=True)


def loss(model, batch):
    return (model.act(model.w) * batch.mean()).sum()


def updating(tx):
    def use(model):
        state = tx.init(model)
        for _ in range(2):
            updates, state = tx.update(model, state, model)
        return updates

    return use


def stepping(step):
    return lambda model: step(step.init(model), DATA)


def momentum(ox):
    return ox.sgd(0.1, momentum=0.9)


# Each makes something that lives on, and returns what to do with a model.
USES = {
    "a new optimizer": lambda ox: lambda model: updating(momentum(ox))(model),
    "a living optimizer": lambda ox: updating(momentum(ox)),
    "a schedule of the user's": lambda ox: updating(ox.sgd(lambda n: 0.1, momentum=0.9)),
    "MultiSteps": lambda ox: updating(ox.MultiSteps(momentum(ox), 2)),
    "a utility": lambda ox: lambda model: ox.apply_updates(model, model),
    "a projection": lambda ox: lambda model: ox.projections.projection_l2_ball(model),
    "compile_once": lambda ox: updating(safetrain.compile_once(momentum(optax))),
    "fit": lambda ox: lambda model: safetrain.fit(loss, model, momentum(ox), DATA),
    "train_step": lambda ox: lambda m: stepping(safetrain.train_step(loss, momentum(ox)))(m),
    "a living train_step": lambda ox: stepping(safetrain.train_step(loss, momentum(ox))),
}


def kept_by(use, size):
    """How many of three dropped models `use` keeps, each with a lambda over `size` numbers."""

    def trial(i):
        table = jnp.full(size, i + 2.0)
        use(Model(jnp.ones(3), lambda x: x + table[0]))
        return weakref.ref(table)

    tables = [trial(i) for i in range(3)]
    gc.collect()
    gc.collect()
    return sum(table() is not None for table in tables)


@pytest.mark.parametrize("size", [4, 100_000], ids=["light", "heavy"])
@pytest.mark.parametrize("name", USES)
def test_with_our_imports(name, size):
    assert kept_by(USES[name](safetrain.optax), size) == 0


@pytest.mark.parametrize("size", [4, 100_000], ids=["light", "heavy"])
@pytest.mark.parametrize("name", ["a new optimizer", "a living optimizer", "a utility"])
@pytest.mark.parametrize("flag", [installed, contextlib.nullcontext], ids=["flag", "upstream"])
def test_with_the_flag_as_with_optax(flag, name, size):
    with flag():
        assert kept_by(USES[name](optax), size) == 0


def test_a_planted_leak_is_seen():
    structures = []
    assert kept_by(lambda model: structures.append(jax.tree.structure(model)), 4) == 3
