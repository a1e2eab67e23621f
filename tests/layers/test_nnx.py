import dataclasses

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


class Acting(nnx.Module):
    def __init__(self, act):
        self.layers = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), act)

    def __call__(self, x):
        return self.layers(x)


@dataclasses.dataclass(frozen=True)
class Scale:
    """Equal to any other, whatever it scales by."""

    def __init__(self, by):
        object.__setattr__(self, "by", by)

    def __call__(self, x):
        return x * self.by


def times(by):
    return lambda x: nnx.relu(x) * by


@pytest.mark.parametrize("make", [times, Scale, lambda by: times(jnp.full(3, by))])
def test_blocks_are_compared_by_what_they_compute(make):
    blocks = [Acting(make(2.0)) for _ in range(3)]
    deep = nnx.clone(Repeat(blocks, 3))
    assert_same(deep(X), nnx.Sequential(*blocks)(X))
    assert "cond" not in str(jax.make_jaxpr(lambda x: deep(x))(X))
    with no_compiles():
        deep(X)
    with pytest.raises(ValueError, match=r"block 2 differs.*layers\.layers\.1"):
        Repeat([Acting(make(by)) for by in (2.0, 2.0, 3.0)], 3)(X)


@pytest.mark.parametrize("make", [times, Scale])
def test_functions_in_a_plain_list_beside_modules(make):
    class Listed(nnx.Module, pytree=False):
        def __init__(self, act):
            self.steps = [nnx.Linear(3, 3, rngs=nnx.Rngs(0)), act]

        def __call__(self, x):
            return self.steps[1](self.steps[0](x))

    blocks = [Listed(make(by)) for by in (2.0, 2.0, 3.0)]
    assert_same(Repeat(blocks[:2], 2)(X), blocks[1](blocks[0](X)))
    with pytest.raises(ValueError, match=r"block 1 differs.*steps"):
        Repeat(blocks[1:], 2)(X)


@pytest.mark.parametrize("make", [lambda m: lambda x: m.layers.layers[0](x), lambda m: m.__call__])
def test_a_function_that_refers_to_its_own_block_is_refused(make):
    blocks = [Acting(nnx.relu), Acting(nnx.relu)]
    for block in blocks:
        block.shortcut = make(block)
    with pytest.raises(ValueError, match="block 0's shortcut refers to the block itself"):
        Repeat(blocks, 2)


def test_setting_an_attribute_to_an_equal_object_reaches_every_layer():
    class Scaled(nnx.Module):
        def __init__(self):
            self.scale = Scale(1.0)

        def __call__(self, x):
            return self.scale(x)

    deep = Repeat([Scaled(), Scaled()], 2)
    deep.set_attributes(scale=Scale(3.0))
    assert_same(deep(X), X * 9)


def test_a_change_after_the_first_call_is_refused_too():
    scales = [[2.0], [2.0]]
    deep = Repeat([Acting(lambda x, by=by: x * by[0]) for by in scales], 2)
    deep(X)
    scales[1][0] = 3.0
    with pytest.raises(ValueError, match="block 1 differs"):
        deep(X)


def test_rngs_reach_only_a_block_that_asks_and_may_be_returned():
    class Passing(nnx.Module):
        def __call__(self, x, rngs):
            return x + rngs.normal(()), rngs

    deep, unrolled = pair()
    assert_same(deep(X, rngs=nnx.Rngs(0)), unrolled(X), atol=1e-5)
    blocks, rngs = [Passing(), Passing()], nnx.Rngs(0)
    y, returned = Repeat(blocks, 2, True)(X, rngs)
    assert_same(y, nnx.Sequential(*blocks)(X, nnx.Rngs(0))[0])
    assert returned.default.count[...] == rngs.default.count[...] == 2


@pytest.mark.filterwarnings("ignore:Variable hooks")
def test_errors():
    with pytest.raises(TypeError, match="lambda rngs"):
        Repeat(Block(nnx.Rngs(0)), 2)
    with pytest.raises(ValueError, match="hooks"):
        Repeat([nnx.Dict(w=nnx.Param(X, on_get_value=lambda _, v: v)) for _ in range(2)], 2)
    with pytest.raises(ValueError, match="block 1 differs"):
        Repeat([nnx.Dropout(rate) for rate in (0.1, 0.2)], 2)


def test_capture_records_its_result():
    deep = Repeat(lambda rngs: nnx.Linear(3, 3, rngs=rngs), 2, rngs=nnx.Rngs(0))
    result, seen = nnx.capture(deep, nnx.Intermediate, method_outputs=nnx.Intermediate)(X)
    assert_same(seen["__call__"].get_value(), (result,))
