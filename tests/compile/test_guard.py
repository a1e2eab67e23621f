import functools
import gc
import inspect
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import safetrain
from safetrain import TracerEscapeError
from tests.optional_nnx import nnx
from tests.probes import assert_same

X = jnp.ones(3)
STASH = None


def test_a_global_is_named_with_its_line_and_the_remedy():
    global STASH

    def f(x):
        global STASH
        STASH = jnp.sin(x)

    line = inspect.getsourcelines(f)[1] + 2
    jax.jit(f)(X)  # JAX tracing it first must not hide the escape.
    guarded = safetrain.jit(f)
    for _ in range(2):
        with pytest.raises(TracerEscapeError, match=rf"global `STASH`.*guard.py:{line}.*Return"):
            guarded(X)
    STASH = None


def test_attribute_of_a_static_self():
    class Model:
        @functools.partial(safetrain.jit, static_argnums=0)
        def __call__(self, x):
            self.last = x * 2
            return x

    with pytest.raises(TracerEscapeError, match=r"`self\.last`"):
        Model()(X)


def test_container_and_recovery():
    log = {"values": []}
    keep = [True]

    @safetrain.jit
    def f(x):
        if keep.pop() if keep else False:
            log["values"].append(x + 1)
        return x * 2

    for _ in range(2):
        with pytest.raises(TracerEscapeError, match=r"log\['values'\]\[0\]"):
            f(X)
    log["values"].clear()
    assert_same(f(X), X * 2)


@pytest.mark.parametrize("jax_first", [False, True])
@pytest.mark.parametrize("use", [lambda x, t: x + t, lambda x, t: t])
def test_memo(jax_first, use):
    @functools.cache
    def table():
        return jnp.arange(3.0) * 2

    def f(x):
        return use(x, table())

    if jax_first:
        jax.jit(f)(X)
    for _ in range(2):
        with pytest.raises(TracerEscapeError, match=r"memo of .*table.*test_guard.py"):
            safetrain.jit(f)(X)


@pytest.mark.parametrize("inner", ["grad", "scan", "vmap", "jit"])
def test_escape_from_an_inner_transformation(inner):
    kept = []

    def body(x):
        kept.append(jnp.cos(x))
        return x.sum()

    step = lambda c, x: (c, body(x))
    f = {
        "grad": jax.grad(body),
        "scan": lambda x: jax.lax.scan(step, 0.0, x),
        "vmap": jax.vmap(body),
        "jit": jax.jit(body),
    }[inner]
    jax.jit(f)(X)
    kept.clear()
    with pytest.raises(TracerEscapeError, match=r"`kept\[0\]`.*test_guard.py"):
        safetrain.jit(f)(X)


def test_using_a_dead_tracer_is_still_jaxs_error():
    kept = []
    jax.jit(kept.append)(X)
    with pytest.raises(jax.errors.UnexpectedTracerError, match=r"`kept\[0\]`"):
        safetrain.jit(lambda x: x + kept[0])(X)


@pytest.mark.parametrize("long_trace", [False, True])
def test_an_escape_beside_a_rule_that_keeps_the_trace_alive(long_trace):
    kept = []

    def f(x):
        kept.append(jax.nn.relu(x))
        if long_trace:
            gc.collect()
        return jax.nn.relu(x)

    with pytest.raises(TracerEscapeError, match=r"`kept\[0\]`"):
        safetrain.jit(f)(X)


def test_lower_is_guarded():
    kept = []
    with pytest.raises(TracerEscapeError):
        safetrain.jit(lambda x: kept.append(x)).lower(X)


@pytest.mark.full
@pytest.mark.parametrize(
    "model",
    [nn.RNN(nn.GRUCell(4)), nn.remat(nn.Dense)(4), nn.MultiHeadDotProductAttention(2)],
    ids=["rnn", "remat", "attention"],
)
def test_no_false_alarm_on_linen(model):
    x = jnp.ones((2, 3, 4))
    params = jax.jit(model.init)(jax.random.key(0), x)
    grad = jax.grad(lambda p: model.apply(p, x).sum())
    assert_same(safetrain.jit(grad)(params), jax.jit(grad)(params), atol=1e-5)


def test_no_false_alarm_on_rules_that_close_over_tracers():
    def f(x):
        scale = x * 2

        @jax.custom_vjp
        def g(y):
            return y * scale

        g.defvjp(lambda y: (y * scale, None), lambda _, ct: (ct * scale,))
        return g(x) + jax.jit(lambda y: y * scale)(x)

    assert_same(safetrain.jit(f)(X), f(X))


def test_no_false_alarm_on_nnx():
    graph, state = nnx.split(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    f = lambda state, x: nnx.grad(lambda m: m(x).sum())(nnx.merge(graph, state))
    assert_same(safetrain.jit(f)(state, X), jax.jit(f)(state, X))


def test_an_outer_tracer_may_be_stored():
    kept = []

    def outer(w):
        kept.append(w)
        return safetrain.jit(lambda x: kept.append(w) or (x * w).sum())(X)

    assert_same(jax.grad(outer)(X), X)


def test_another_threads_escape_is_not_ours():
    kept = []

    def f(x):
        thread = threading.Thread(target=lambda: jax.jit(lambda y: kept.append(y))(1.0))
        thread.start()
        thread.join()
        return x + 1

    assert_same(safetrain.jit(f)(X), X + 1)
    assert len(kept) == 1
