"""A predictor gives what its module would, call after call, and leaves the module alone."""

import concurrent.futures
import gc
import weakref

import equinox as eqx
import flax.errors
import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from safetrain import InvalidArgumentError, inference
from tests.optional_nnx import nnx
from tests.probes import assert_same, gc_off, live_bytes, no_compiles

X = np.random.default_rng(0).normal(size=(1, 3, 8)).astype("f")
pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow")


def decode(fn):
    return [fn(X[:, i : i + 1]) for i in range(3)]


def attention(seed=0):
    module = nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(seed))
    module.init_cache(X.shape)
    return module


class Counter(nnx.Module):
    def __init__(self, step=1):
        self.count, self.step = nnx.Variable(jnp.zeros(())), step

    def __call__(self):
        self.count[...] += self.step
        self.sow(nnx.Intermediate, "seen", self.count[...])
        return self.count[...]

    def store(self, value):
        self.count.set_value(value)
        return value + 0


def test_a_kv_cache_is_carried_reset_and_replaced():
    module = attention()
    predict, expected, other = inference(module), decode(attention()), attention(1)
    assert_same(decode(predict), expected)
    assert_same(nnx.state(module), nnx.state(attention()))
    with no_compiles():
        predict.reset()
        again = decode(predict)
        predict.update(other)
        updated = decode(predict)
    assert_same((again, updated), (expected, decode(other)))


def test_random_state_advances_as_the_modules_would():
    sample = lambda rngs, logits: jax.random.categorical(rngs(), logits)
    rngs, logits = nnx.Rngs(0), jnp.zeros(1000)
    predict = inference(sample, rngs)
    got = [int(predict(logits)) for _ in range(4)]
    assert got == [int(sample(rngs, logits)) for _ in range(4)]
    assert len(set(got)) > 1


def test_linens_mutable_collections_are_carried():
    model = nn.MultiHeadDotProductAttention(2, decode=True)
    variables = model.init(jax.random.key(0), X)
    predict = inference(model, variables, mutable=["cache"])
    causal = model.clone(decode=False).apply(variables, X, mask=nn.make_causal_mask(X[..., 0]))
    for _ in range(2):
        outputs = decode(predict)  # Each holds a cache, which later calls must not consume.
        assert_same(jnp.concatenate([y for y, _ in outputs], 1), causal, atol=1e-5)
        assert [int(state["cache"]["cache_index"]) for _, state in outputs] == [1, 2, 3]
        predict.reset()
    assert variables["cache"]["cache_index"] == 0


def test_inputs_and_results_that_become_state_are_not_consumed():
    predict, given = inference(Counter()), jnp.float32(5)
    predict(given, method="store")
    results = [predict() for _ in range(3)]
    assert [float(x) for x in (given, *results)] == [5, 6, 7, 8]


def test_threads_lose_no_call_and_memory_stays_flat():
    with gc_off():
        module = Counter()
        before, predict = live_bytes(), inference(module)
        predict(), predict()
        warm = live_bytes()
        with no_compiles(), concurrent.futures.ThreadPoolExecutor(4) as pool:
            counts = sorted(pool.map(lambda _: int(predict()), range(40)))
        assert (counts, live_bytes()) == (list(range(3, 43)), warm)
        predict.close()
        assert live_bytes() == before < warm


def test_state_is_not_carried_through_a_transformation():
    predict = inference(Counter())
    with pytest.raises(InvalidArgumentError, match="inside jit"):
        jax.jit(lambda: predict())()
    assert predict() == 1


@pytest.mark.full
def test_a_key_that_is_drawn_and_not_used_does_not_bar_transformations():
    class Noisy(nnx.RNN):
        def noise(self):
            return self.rngs.normal(())

    build = lambda: Noisy(nnx.GRUCell(8, 3, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    predict, expected = inference(build()), jax.grad(lambda x: build()(x).sum())(X)
    for _ in range(2):
        assert_same(jax.grad(lambda x: predict(x).sum())(X), expected, atol=1e-6)
        assert_same(jax.jit(lambda x: predict(x))(X), predict(X))
    with pytest.raises(InvalidArgumentError, match="inside jit"):
        jax.jit(lambda: predict(method="noise"))()


def test_random_state_among_the_inputs_advances():
    sample = lambda scale, rngs: scale * rngs.normal(())
    predict, rngs, own = inference(sample, 2.0), nnx.Rngs(0), nnx.Rngs(0)
    got = [predict(rngs), predict(rngs=rngs), predict(rngs)]
    assert_same(got, [sample(2.0, own) for _ in range(3)])
    assert_same(jax.jit(lambda: predict(nnx.Rngs(0)))(), got[0])
    with pytest.raises(flax.errors.TraceContextError, match="to each call instead"):
        inference(sample, 2.0, rngs=rngs)()


class Recurrent(nn.Module):
    """It makes its state on the first call, and sows into the same collection and another."""

    @nn.compact
    def __call__(self, x):
        carry = self.variable("memory", "carry", lambda: (jnp.zeros((1, 3)),) * 2)
        carry.value, y = nn.LSTMCell(3)(carry.value, x)
        self.sow("memory", "seen", y)
        self.sow("losses", "aux", y.sum(), reduce_fn=jnp.add, init_fn=float)
        return y


@pytest.mark.full
@pytest.mark.parametrize("lift", [lambda kind: kind, nn.remat, nn.jit])
def test_linens_variables_are_carried_and_what_it_sows_is_not(lift):
    model, mutable = nn.Sequential([lift(Recurrent)(name="cell")]), ["memory", "losses"]
    variables = {"params": model.init(jax.random.key(0), X[:, 0])["params"]}
    predict, expected = inference(model, variables, mutable=mutable), []
    for i in range(3):
        expected.append(model.apply(variables, X[:, i], mutable=mutable))
        memory = {name: {"carry": x["carry"]} for name, x in expected[-1][1]["memory"].items()}
        variables = {**variables, "memory": memory}
    assert_same([predict(X[:, i]) for i in range(3)], expected, atol=1e-6)


def test_a_model_that_keeps_growing_is_right_and_is_warned_of():
    class Logged(nnx.Module):
        def __call__(self, x):
            self.sow(nnx.Variable, "log", x)
            return sum(self.log.get_value())

    predict = inference(Logged())
    with pytest.warns(UserWarning, match="keeps adding arrays to itself, such as log/3") as caught:
        assert [predict(1.0) for _ in range(5)] == [1, 2, 3, 4, 5]
    assert [w.filename for w in caught if w.category is UserWarning] == [__file__]


def test_update_takes_changed_static_fields():
    @flax.struct.dataclass
    class Weights:
        w: jax.Array
        temperature: float = flax.struct.field(pytree_node=False)

    predict = inference(lambda v, x: v.w * x / v.temperature, Weights(jnp.ones(()), 1.0))
    counter = inference(Counter())
    assert (predict(1.0), counter()) == (1, 1)
    predict.update(Weights(jnp.ones(()), 4.0)), counter.update(Counter(3))
    assert (predict(1.0), counter(), counter()) == (0.25, 3, 6)


def test_an_equinox_model_runs_in_inference_mode():
    def build(seed):
        mlp = eqx.nn.MLP(8, 2, 4, 1, key=jax.random.key(seed))
        return eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.5)])

    predict = inference(build(0))
    assert_same(predict(X[0, 0]), build(0)[0](X[0, 0]))
    predict.update(build(1))
    assert_same(predict(X[0, 0]), build(1)[0](X[0, 0]))


def test_closing_frees_the_static_fields():
    module = Counter()
    module.activation = lambda x: x
    ref, predict = weakref.ref(module.activation), inference(module)
    assert [predict(), predict()] == [1, 2]
    del module
    gc.collect()
    assert ref() is not None
    predict.close()
    gc.collect()
    assert ref() is None
