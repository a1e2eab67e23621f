"""A model of `ref` Variables gives what the plain one does, and keeps its references."""

import jax
import numpy as np
import optax
import pytest

import safetrain
from safetrain import nnx
from tests.probes import assert_same

X = np.arange(32, dtype="f").reshape(8, 4) / 9


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x, rngs=None):
        return self.drop(self.norm(self.linear(x)), rngs=rngs)


def loss(model, x):
    return (model(x) ** 2).mean()


def jitted(tmp_path):
    model, step = Block(nnx.Rngs(0)), nnx.jit(loss)
    return [step(model, X) for _ in range(3)], model


def fitted(tmp_path):
    model = Block(nnx.Rngs(0))
    options = {"epochs": 2, "batch_size": 4, "checkpoint_dir": tmp_path}
    result = safetrain.fit(loss, model, optax.sgd(0.1), X, wrt=nnx.PathContains("norm"), **options)
    loaded = safetrain.load_checkpoint(tmp_path, model).params
    return result.history["loss"], [model, result.params, loaded]


def predicted(tmp_path):
    model, rngs = Block(nnx.Rngs(0)), nnx.Rngs(1)
    with safetrain.inference(lambda m, x, rngs: m(x) + rngs.normal(()), model) as predict:
        results = [predict(X, rngs), predict(X, rngs)]
        predict.update(Block(nnx.Rngs(2)))
        return [*results, predict(X, rngs)], [model, rngs]


def repeated(tmp_path):
    model, rngs = nnx.Repeat(Block, 2, rngs=nnx.Rngs(0)), nnx.Rngs(dropout=1)
    results = model(X), nnx.jit(loss)(model, X), model(X, rngs=rngs), model(X, rngs=rngs)
    return results, [model, rngs, nnx.stack_layers(nnx.unstack_layers(nnx.state(model)))]


@pytest.mark.full
@pytest.mark.parametrize("run", [jitted, fitted, predicted, repeated])
def test_references_change_nothing(run, tmp_path):
    found = []
    for ref in (False, True):
        with nnx.var_defaults(ref=ref):
            results, nodes = run(tmp_path / str(ref))
        leaves = jax.tree.leaves(nodes)
        assert {isinstance(leaf, jax.Ref) for leaf in leaves} == {ref}
        found.append((results, [leaf[...] for leaf in leaves]))
    assert_same(*found)


def test_two_variables_with_one_reference_are_refused():
    model = nnx.Module()
    model.w = nnx.Param(X, ref=True)
    model.alias = jax.tree.map(lambda ref: ref, model.w)
    with pytest.raises(safetrain.InvalidArgumentError, match=r"shares its jax\.Ref"):
        safetrain.inference(model)
