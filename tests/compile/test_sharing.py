"""Programs that must share, and look-alikes that must not."""

import gc
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safetrain
from safetrain._compile import specialization
from tests.probes import assert_same, compiles, live_bytes, no_compiles

X = jnp.arange(1.0, 5.0)


def in_scan(fn):
    return lambda x: jax.lax.scan(lambda c, _: (fn(c), None), x, length=2)[0]


def with_slope(slope):
    f = jax.custom_jvp(lambda x: x * 2)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * slope))
    return f


def with_cotangent(slope):
    f = jax.custom_vjp(lambda x: x * 2)
    f.defvjp(lambda x: (x * 2, None), lambda _, g: (g * slope,))
    return f


def with_batch_rule(shift):
    f = jax.custom_batching.custom_vmap(lambda x: x * 2)
    f.def_vmap(lambda size, batched, x: (x + shift, True))
    return f


def capturing(n):
    table = X * n
    return jax.jit(lambda x: x * table)


LOOK_ALIKES = {
    "literal": lambda n: lambda x: x * (1 + n * 2e-7),
    "signed zero": lambda n: lambda x: 1 / (x * [0.0, -0.0][n - 1]),
    "captured": lambda n: (lambda w: lambda x: x * w)(X * n),
    "numpy": lambda n: lambda x: x * np.full(4, n, "f"),
    "inner jit": lambda n: lambda x, f=capturing(n): f(x),  # noqa: B008
    "inner jit in a scan": lambda n: in_scan(capturing(n)),
    "inner numpy": lambda n: in_scan(jax.jit(lambda x: x * np.full(4, n, "f"))),
    "output tree": lambda n: lambda x: {"ab"[n - 1]: x},
    "operand order": lambda n: lambda x: x - x[::-1] if n == 1 else x[::-1] - x,
    "weak type": lambda n: lambda x: jnp.asarray([1.0, np.float32(1)][n - 1]),
    "callback": lambda n: lambda x: jax.pure_callback(lambda v: v * n, x, x),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    for n in (1, 2, 1):
        ours, theirs = safetrain.jit(LOOK_ALIKES[name](n))(X), jax.jit(LOOK_ALIKES[name](n))(X)
        assert_same(ours, theirs, rtol=0, atol=0)
        assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)


@pytest.mark.parametrize("make", [with_slope, with_cotangent])
def test_derivative_rules_are_never_borrowed(make):
    for slope in (3.0, 5.0):
        f = safetrain.jit(in_scan(make(slope)))
        assert f(1.0) == 4
        assert jax.grad(f)(1.0) == jax.jit(jax.grad(f))(1.0) == slope**2
        assert f(1.0) == 4


def test_a_rule_may_call_a_jitted_function_with_a_new_signature():
    helper = safetrain.jit(lambda tree: 2.0 if "two" in tree else 3.0)
    helper({"two": X})
    f = jax.custom_jvp(lambda x: x * 1)
    f.defjvp(lambda primals, tangents: (primals[0], tangents[0] * helper({"three": X})))
    assert jax.grad(safetrain.jit(f))(1.0) == 3


def test_batching_rules_are_never_borrowed():
    for shift in (1.0, 2.0):
        assert_same(jax.vmap(safetrain.jit(with_batch_rule(shift)))(X), X + shift)


def test_effects_reach_their_own_function():
    logs = [], []
    for log in logs:
        safetrain.jit(lambda x: jax.debug.callback(log.append, x))(X)
    jax.effects_barrier()
    assert [len(log) for log in logs] == [1, 1]


def test_donation_and_device_are_not_borrowed():
    safetrain.jit(lambda x: x + 9, donate_argnums=0)(X + 0)
    f, x = safetrain.jit(lambda x: x + 9), X + 0
    f(x)
    assert not x.is_deleted()
    other = jax.devices("cpu")[2]
    assert f(jax.device_put(x, other)).devices() == {other}


def test_settings_are_not_borrowed():
    plain = safetrain.jit(lambda x: x + 1)
    aware = safetrain.jit(lambda x: x + (2 if jax.config.jax_enable_x64 else 1))
    assert aware(X)[0] == 2
    with jax.enable_x64():
        assert (plain(X)[0], aware(X)[0]) == (2, 3)


def test_a_numpy_number_changed_between_the_trace_and_the_first_call():
    rate = np.array(23, "f")
    f = safetrain.jit(lambda x: x * rate)
    f.eval_shape(X)
    rate[...] = 29
    f(X)
    assert_same(safetrain.jit(lambda x: x * np.array(23, "f"))(X), X * 23)


def test_compiler_settings_are_part_of_a_program_and_logging_is_not():
    run = lambda: safetrain.jit(lambda x: x * 17)(X)
    level = jax.config.jax_optimization_level
    run()
    jax.config.update("jax_optimization_level", "O1")
    try:
        with compiles() as names:
            run(), run()
    finally:
        jax.config.update("jax_optimization_level", level)
    assert len(names) == 1
    with no_compiles(), jax.log_compiles():
        run()


@pytest.mark.parametrize(
    "fn",
    [
        jax.grad(lambda x: nn.max_pool(x[None, :, None], (2,)).sum()),
        lambda x: jnp.searchsorted(x, x),
        lambda x: jax.random.normal(jax.random.key(0), x.shape),
    ],
)
def test_parameters_that_are_jaxs_own_objects_do_not_stop_sharing(fn):
    safetrain.jit(lambda x: fn(x))(X)
    with no_compiles():
        safetrain.jit(lambda x: fn(x))(X)


def test_a_fault_of_ours_is_logged_and_runs_as_jax_does(monkeypatch, caplog):
    monkeypatch.setattr(specialization, "as_constants", lambda captured: ["planted"])
    f = safetrain.jit(lambda x: x * X)
    assert_same([f(X), f(X)], [X * X] * 2)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "<lambda> runs unshared" in caplog.text
    caplog.clear()


def test_a_fresh_rnn_gradient_compiles_nothing():
    model = nn.RNN(nn.SimpleCell(4, activation_fn=nn.relu))
    batches = [jnp.full((2, 3, 4), value) for value in (1.0, 2.0)]
    params = jax.jit(model.init)(jax.random.key(0), batches[0])
    grad = lambda x: jax.grad(lambda p: model.apply(p, x).sum())
    safetrain.jit(grad(batches[0]))(params)
    with no_compiles():
        ours = safetrain.jit(grad(batches[1]))(params)
    assert_same(ours, jax.jit(grad(batches[1]))(params))


def test_a_fresh_closure_under_grad_compiles_nothing():
    run = lambda: jax.grad(safetrain.jit(lambda x: jax.nn.relu(jnp.sin(x)).sum()))(X)
    run()
    with no_compiles():
        run()


@pytest.mark.parametrize("name", ["captured", "inner jit", "inner jit in a scan"])
def test_captured_arrays_are_not_kept(name):
    safetrain.clear_cache()
    gc.collect()
    before = live_bytes()
    f = safetrain.jit(LOOK_ALIKES[name](3))
    f(X)
    assert live_bytes() > before
    del f
    gc.collect()
    assert live_bytes() == before


def test_threads(empty_cache):
    safetrain.configure_cache(max_programs=2)

    def work(n):
        weights = np.full(4, n, "f")
        if n % 10 == 0:
            safetrain.clear_cache()
        return float(safetrain.jit(lambda x: (x * weights)[0] + n % 3)(X))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(30))) == [n + n % 3 for n in range(30)]


OPERATIONS = [
    lambda c: lambda x: x * c,
    lambda c: lambda x: x + jnp.full(4, c),
    lambda c: (lambda w: lambda x: x - w)(X * c),
    lambda c: lambda x: jnp.roll(x, int(c)),
    lambda c: lambda x: jax.lax.cond(x[0] > c, jnp.sin, jnp.cos, x),
    lambda c: in_scan(lambda x: jnp.tanh(x * c)),
    lambda c: capturing(c),
    lambda c: with_slope(c),
]


@given(st.lists(st.sampled_from(OPERATIONS), min_size=1, max_size=3), st.data())
def test_random_programs_agree_with_jax(operations, data):
    for _ in range(2):
        steps = [make(data.draw(st.sampled_from([0.5, 1.0, 2.0]))) for make in operations]

        def f(x):
            for step in steps:
                x = step(x)
            return x.sum()

        ours = safetrain.jit(f)
        assert_same((ours(X), jax.grad(ours)(X)), jax.jit(jax.value_and_grad(f))(X))
