import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from safetrain import Sequential
from tests.probes import assert_same, gc_off, live_bytes

X, KEY = jnp.arange(6.0).reshape(2, 3), jax.random.key(0)


class Parent(nn.Module):
    kind: type

    @nn.compact
    def __call__(self, x):
        return self.kind([nn.Dense(3), self.kind([nn.Dense(2, name="named")])])(x)


def shared(kind):
    layer = nn.Dense(3)
    return kind([layer, nn.tanh, layer])


def vmapped(kind):
    return nn.vmap(kind, variable_axes={"params": 0}, split_rngs={"params": True})([nn.Dense(2)])


MODELS = {
    "tuple": lambda kind: kind([nn.Dense(3), lambda x: (x, x + 1), jnp.multiply]),
    "dict": lambda kind: kind([lambda x: {"inputs": x}, nn.Dense(2)]),
    "inline": lambda kind: kind([lambda x: nn.Dense(4)(x), lambda x: nn.Dense(2)(x)]),
    "shared": shared,
    "nested": lambda kind: kind([kind([nn.Dense(4), nn.relu]), nn.Dense(1)]),
    "in a parent": Parent,
    "mutable": lambda kind: kind([nn.BatchNorm(False), nn.Dropout(0.5, deterministic=False)]),
    "jit": lambda kind: nn.jit(kind)((nn.Dense(2), nn.relu)),
    "remat": lambda kind: nn.remat(kind)([nn.Dense(2), nn.relu]),
    "vmap": vmapped,
}


@pytest.mark.parametrize("name", MODELS)
def test_same_as_flax(name):
    def run(model):
        variables = model.init(KEY, X)
        return variables, model.apply(variables, X, mutable=True, rngs={"dropout": KEY})

    assert_same(run(MODELS[name](Sequential)), run(MODELS[name](nn.Sequential)), rtol=0, atol=0)


def test_equal_by_value():
    make = lambda width: Sequential([nn.Dense(width), nn.relu])
    assert len({make(2), make(2), make(3)}) == 2
    assert [f.name for f in dataclasses.fields(Sequential)] == ["layers", "parent", "name"]


@pytest.mark.parametrize("kind", [Sequential, nn.remat(Sequential)])
def test_different_ties_are_unequal(kind):
    def models():
        a, b = nn.Dense(3), nn.Dense(3)
        lists = [a, b, b], [a, a, b], [a, b, a], [nn.WeightNorm(a), a], [nn.WeightNorm(a), b]
        return [kind(layers) for layers in lists]

    assert models() == models()
    assert [models().index(model) for model in models()] == [0, 1, 2, 3, 4]


def test_no_array_outlives_a_step():
    model = Sequential([nn.Dense(64), nn.relu, Sequential([nn.Dense(1)])])
    grad = jax.grad(lambda p: model.apply(p, X).sum())
    params = grad(model.init(KEY, X))
    with gc_off():
        before = live_bytes()
        for _ in range(3):
            params = grad(params)
        assert live_bytes() == before


@pytest.mark.parametrize(
    ("layers", "message"), [([], "empty"), ([nn.relu, 3], r"layers\[1\]"), (nn.relu, "sequence")]
)
def test_bad_layers(layers, message):
    with pytest.raises(ValueError, match=message):
        Sequential(layers)
