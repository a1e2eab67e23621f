"""The warning about a function that keeps compiling."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import safetrain

pytestmark = pytest.mark.usefixtures("empty_cache")


def warnings_of(call, values=range(1, 20)):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in values:
            call(n)
    return [each for each in caught if each.category is safetrain.RecompileWarning]


def jitted():
    f = safetrain.jit(lambda scale, batch: scale * batch["tokens"])
    return lambda n: f(n, {"tokens": np.ones((2, n), "f")})


def static():
    f = safetrain.jit(lambda x, width: jnp.full(width, x), static_argnames="width")
    return lambda n: f(1.0, width=n)


def growing():
    f = safetrain.jit(lambda history: sum(history))
    return lambda n: f([1.0] * n)


def scanning():
    return lambda n: safetrain.lax.scan(lambda c, x: (c + x, c), 0.0, np.ones(n, "f"))


def stepping():
    step = safetrain.train_step(lambda params, batch: (params * batch).sum(), optax.sgd(0.1))
    return lambda n: step(step.init(jnp.ones(())), np.ones((2, n), "f"))


def predicting():
    predict = safetrain.inference(lambda weights, x: weights * x, jnp.ones(()))
    return lambda n: predict(np.ones((2, n), "f"))


def updating():
    tx = safetrain.optax.scale(2.0)
    return lambda n: tx.update({"w": jnp.asarray(np.ones(n, "f"))}, optax.EmptyState())


def fitting():
    loss = lambda params, batch: (params * batch).sum()
    batches = [np.ones((2, n), "f") for n in range(1, 20)]
    return lambda n: n == 1 and safetrain.fit(loss, jnp.ones(()), optax.sgd(0.1), batches, 1)


CAUSES = {
    jitted: ("`batch['tokens']`", "float32[2, 15] to float32[2, 16]", "pad_to_bucket"),
    static: ("`width`", "from 15 to 16", "It is static"),
    growing: ("`history`", "15 leaves to 16 leaves", "same number of entries"),
    scanning: ("lax.scan", "`xs`", "pad_to_bucket"),
    stepping: ("train_step", "`batch`", "float32[2, 16]"),
    predicting: ("predictor", "`args[0]`", "float32[2, 16]"),
    updating: ("optimizer", "['w']", "float32[16]"),
    fitting: ("fit has", "`batch`", "float32[2,"),
}


@pytest.mark.full
@pytest.mark.parametrize("make", CAUSES)
def test_it_is_given_once_with_the_users_line_the_argument_and_the_remedy(make):
    call = make()
    (warning,) = warnings_of(call)
    line = call.__code__.co_firstlineno
    assert (warning.filename, warning.lineno) == (__file__, line)
    for part in (f"{__file__}:{line}", *CAUSES[make]):
        assert part in str(warning.message)


def test_a_few_shapes_changing_numbers_and_buckets_give_none():
    assert not warnings_of(jitted(), [*range(1, 16)] * 3)
    annealed = safetrain.jit(lambda x, n: x / n, static_argnums=1)
    assert not warnings_of(lambda n: annealed(1.0, n + 0.5), range(40))
    total = safetrain.jit(lambda x, mask: (x * mask).sum())
    assert not warnings_of(lambda n: total(*safetrain.pad_to_bucket([range(n)])), range(1, 600, 7))


def test_as_an_error_it_loses_no_donated_array():
    f = safetrain.jit(lambda x: x + 1, donate_argnums=0)
    with warnings.catch_warnings(), pytest.raises(safetrain.RecompileWarning):
        warnings.simplefilter("error", safetrain.RecompileWarning)
        for n in range(1, 20):
            f(x := jnp.ones(n))
    assert f(x).tolist() == [2] * 16


def test_describing_a_batch_of_doubles_gives_no_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        safetrain.fit(lambda w, x: (w * x).mean(), 1.0, optax.sgd(0.1), [np.ones(2)] * 3, 1)
    assert [str(each.message) for each in caught if each.category is UserWarning] == []
