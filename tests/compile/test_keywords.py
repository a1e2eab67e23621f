"""A user's keyword may have a name that a function of ours has for a parameter."""

import jax
import jax.numpy as jnp
import optax
import pytest

import safetrain
from tests.optional_nnx import nnx
from tests.probes import assert_same

X = jnp.arange(1.0, 4.0)


@pytest.mark.parametrize("option", [None, "donate_argnames", "static_argnames"])
def test_jit_takes_a_keyword_named_args(option):
    def solve(y, args, scale):
        return y * args * scale

    def call(jit):
        jitted = jit(solve, **({option: "args"} if option else {}))
        return jitted(X, args=2 if option == "static_argnames" else X + 1, scale=X)

    assert_same(call(safetrain.jit), call(jax.jit))


@pytest.mark.parametrize("name", ["args", "kwargs", "weights", "state", "carried", "self"])
@pytest.mark.parametrize("value", [X, "two"], ids=["array", "string"])
@pytest.mark.parametrize("kind", ["pure", "stateful", "inside jit"])
def test_a_predictor_takes_any_keyword(name, value, kind):
    def model(w, x, /, **given):
        return w * x * (len(given[name]) if isinstance(given[name], str) else given[name])

    if kind == "stateful":

        class Counter(nnx.Module):
            def __init__(self):
                self.count = nnx.Variable(jnp.ones(()))

            def __call__(self, x, /, **given):
                self.count[...] += 1
                return model(self.count[...], x, **given)

        predict = safetrain.inference(Counter())
    else:
        predict = safetrain.inference(model, 2.0)

    def call(x):
        return predict(x, **{name: value})

    got = jax.jit(call)(X) if kind == "inside jit" else call(X)
    assert_same(got, model(2.0, X, **{name: value}))


@pytest.mark.parametrize("name", ["args", "kwargs", "self"])
def test_an_update_takes_any_keyword(name):
    def update(updates, state, params=None, /, **extra):
        return updates * extra[name], state

    tx = safetrain.compile_once(optax.GradientTransformationExtraArgs(lambda params: (), update))
    assert_same(tx.update(X, (), X, **{name: X + 1}), (X * (X + 1), ()))
