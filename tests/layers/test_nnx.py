import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from safetrain.nnx import Repeat, stack_layers, unstack_layers
from tests.probes import assert_same, no_compiles

X = jnp.cos(jnp.arange(12.0)).reshape(4, 3)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(nnx.relu(self.norm(self.linear(x))))

    def shift(self, x, by):
        return x * by + self.linear.kernel[0]


def pair(remat=False):
    rngs = nnx.Rngs(0)
    unrolled = nnx.Sequential(*(Block(rngs.fork()) for _ in range(3)))
    return Repeat(Block, 3, remat, rngs=nnx.Rngs(0)), unrolled


@pytest.mark.parametrize("remat", [False, True])
def test_training_agrees_with_the_unrolled_model(remat):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: (m(X) ** 2).mean())(model))

    states = []
    for model in pair(remat):
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        step(model, optimizer), step(model, optimizer)
        states.append((nnx.state(model), nnx.state(optimizer)))
    assert_same(states[0], stack_layers(states[1]), atol=1e-5)
    assert_same(unstack_layers(states[0]), states[1], atol=1e-5)


def test_eval_mode_and_reverse():
    deep, unrolled = pair()
    deep.eval(), unrolled.eval()
    assert_same(deep(X), unrolled(X))
    expected = X
    for layer in reversed(unrolled.layers):
        expected = layer.shift(expected, 2.0)
    assert_same(deep.in_reverse("shift", X, 2.0), expected)


def test_unjitted_calls_compile_once():
    deep = pair()[0]
    run = lambda: (deep(X), nnx.grad(lambda m: m(X).sum())(deep))
    first = run()
    with no_compiles():
        second = run()
    assert (first[0] != second[0]).any()  # The dropout masks moved on.


def test_sharding_annotations():
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "x"))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:1], "x")):
        deep = Repeat(lambda r: nnx.Linear(3, 3, kernel_init=init, rngs=r), 2, rngs=nnx.Rngs(0))
        assert deep(jnp.ones(3)).tolist() == [9] * 3
    assert deep.block.kernel.out_sharding == (None, None, "x")


def test_errors():
    with pytest.raises(TypeError, match="lambda rngs"):
        Repeat(Block(nnx.Rngs(0)), 2)
    with pytest.raises(ValueError, match="block 1 differs"):
        Repeat([nnx.Dropout(rate) for rate in (0.1, 0.2)], 2)
