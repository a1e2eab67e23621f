import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import safetrain
from safetrain import inference, throughput
from tests.optional_nnx import nnx
from tests.probes import assert_same, compiles, gc_off, live_bytes, live_programs, no_compiles

X = np.random.default_rng(0).normal(size=(23, 3)).astype("f")


class Net(nn.Module):
    depth: int = 1
    width: int = 3

    @nn.compact
    def __call__(self, x, train=True):
        for _ in range(self.depth):
            x = nn.BatchNorm(not train)(nn.Dense(self.width)(x))
        return x

    def doubled(self, x):
        return {"y": 2 * self(x, train=False)}


def make(seed=0, **sizes):
    return Net(**sizes), jax.jit(Net(**sizes).init)(jax.random.key(seed), X)


@pytest.mark.parametrize("depth", [1, 5], ids=["separate", "packed"])
def test_linen_options_and_update(depth):
    model, variables = make(depth=depth)
    predict = inference(model, variables, train=False)
    expected = model.apply(variables, X, train=False)
    assert_same(predict(X), expected)
    assert_same(inference(model, variables)(X, train=False), expected)
    assert_same(inference(model, variables, method="doubled")(X), {"y": 2 * expected})
    new = make(1, depth=depth)[1]
    for form in (new, jax.device_get(new), jax.device_put(new, jax.devices()[0])):
        with no_compiles():
            predict.update(form)
            result = predict(X)
        assert_same(result, model.apply(new, X, train=False))


def test_nnx_runs_in_eval_mode_and_is_left_alone():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    predict, before = inference(model), model.layers[0](X)
    model.layers[0].bias[...] += 1
    assert_same(predict(X), before)
    assert not model.layers[1].deterministic
    predict.update(model)
    assert_same(predict(X), before + 1)


def test_functions_with_python_leaves():
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    assert_same(inference(lambda m, x: jax.vmap(m)(x), model)(X), jax.vmap(model)(X))
    predict = inference(lambda p, x: p["a"] * x, {"a": 2.0})
    predict.update({"a": 3.0})
    assert_same(predict(X), X * 3)


def test_batched_compiles_once_for_any_length_or_iterator():
    predict = inference(lambda p, batch: {"y": batch["a"] * p + batch["b"]}, np.float32(2))

    def reusing_its_buffer():
        buffer = np.empty((5, 3), "f")
        for start in range(0, 23, 5):
            rows = len(X[start : start + 5])
            buffer[:rows] = X[start : start + 5]
            yield {"a": buffer[:rows], "b": buffer[:rows]}

    with compiles() as names:
        for n in (1, 7, 8, 23):
            result = predict.batched({"a": X[:n], "b": X[:n]}, batch_size=8)["y"]
            assert type(result) is np.ndarray
            np.testing.assert_allclose(result, X[:n] * 3, rtol=1e-6)
        np.testing.assert_allclose(predict.batched(reusing_its_buffer(), 8)["y"], X * 3, rtol=1e-6)
    assert len(names) == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_only(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    inference(lambda p, x: x, {}).batched(X, 8)
    assert ("23/23" in screen.getvalue()) == terminal


@pytest.mark.parametrize("kind", ["linen", "nnx"])
@pytest.mark.parametrize("closed", [False, True])
def test_one_copy_of_the_weights_freed_with_the_programs(kind, closed):
    def build():
        if kind == "nnx":
            return inference(nnx.Linear(3, 10_000, rngs=nnx.Rngs(0)))
        return inference(
            nn.Dense(10_000),
            {"params": {"kernel": np.ones((3, 10_000), "f"), "bias": np.ones(10_000, "f")}},
        )

    build()(X)
    with gc_off():
        before = live_bytes(), live_programs()
        predict = build()
        predict(X)
        assert (live_bytes(), live_programs()) == (before[0] + 160_000, before[1] + 1)
        if closed:
            predict.close()
        else:
            del predict
        assert (live_bytes(), live_programs()) == before


def test_threads_see_whole_updates_and_compile_once():
    predict = inference(lambda p, x: p[0] - p[1] + x, [np.zeros(3, "f")] * 2)

    def work(n):
        predict.update([np.full(3, n, "f"), np.full(3, n, "f")])
        return float(np.asarray(predict(np.full(3, n, "f")))[0])

    with compiles() as names, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == list(range(40))
    assert len(names) == 1


def test_errors():
    model, variables = make()
    predict = inference(model, variables, train=False)
    with pytest.raises(
        ValueError, match=r"BatchNorm_0/mean is float32\[4\] instead of float32\[3\]"
    ):
        predict.update(make(width=4)[1])
    with pytest.raises(ValueError, match="do not match the model"):
        inference(model, variables["params"])(X)
    with pytest.raises(ValueError, match=r"unequal leading dimensions: data\[0\] has 23"):
        predict.batched((X, X[1:]))
    for empty in (X[:0], iter([]), {}):
        with pytest.raises(ValueError, match="data is empty"):
            predict.batched(empty)
    with pytest.raises(ValueError, match="one row of output"):
        inference(lambda p, x: x.sum(), {}).batched(X)
    with predict:
        predict(X)
        variables["params"]["Dense_0"]["bias"].delete()
        with pytest.raises(safetrain.ClosedError, match="update"):
            predict(X)
    for use in (predict, predict.batched, predict.update):
        with pytest.raises(safetrain.ClosedError, match="closed"):
            use(X)


def test_functions_that_compile_to_nothing_are_refused():
    kept = []
    with pytest.raises(safetrain.TracerEscapeError, match=r"kept\[0\]"):
        inference(lambda p, x: kept.append(x * 2), {})(X)
    for refuse in (inference(lambda p, x: 0, {}), lambda x: throughput(jax.jit(lambda x: None), x)):
        with pytest.raises(safetrain.SafetrainError, match="returns no array"):
            refuse(X)


def test_throughput_waits_for_results_and_sets_the_first_call_apart(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    class Pending:
        def block_until_ready(self):
            clock[0] += 0.01 if clock[0] else 2.01

    result = throughput(lambda x: (x, Pending()), jnp.ones(1))
    assert (result.calls_per_second, result.compile_seconds) == pytest.approx((100, 2))
    assert result.spread == pytest.approx(0, abs=1e-9)
