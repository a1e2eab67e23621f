"""Programs that differ only in scalar numbers share an executable, and each keeps its values."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safetrain
from tests.compile.test_sharing import X, in_scan, with_cotangent
from tests.optional_nnx import nnx
from tests.probes import assert_same, compiles, no_compiles

pytestmark = pytest.mark.usefixtures("empty_cache")
DEVICES = jax.devices("cpu")
MESH = jax.sharding.Mesh(DEVICES, "x")
NUMBERS = 0.6, 0.8, 1.9, 0.6, 1.0, 0.0, -2.73


def assert_shared(make, numbers=NUMBERS, x=X, jit_options=None, special=(0, 1), **tolerance):
    """`make(number)` gives JAX's results and types. The first two compile, and the `special`."""
    for i, number in enumerate(numbers):
        theirs = jax.jit(make(number), **jit_options or {})(x)
        with compiles() as names:
            ours = safetrain.jit(make(number), **jit_options or {})(x)
        assert i < 2 or number in special or not names, (number, names)
        assert_same(ours, theirs, **tolerance)
        assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)


def counting_up_to(n):
    return lambda x: jax.lax.while_loop(lambda c: c.sum() < 20 + n, lambda c: c + 3 + n, x)


def with_rule(n):
    f = jax.custom_jvp(lambda x: x * n)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * (n + 1)))
    return f


def scanning(n):
    body = lambda c, x: (c * n + x * X[0], (c - n, n))
    return lambda x: jax.lax.scan(body, n, x, reverse=True, unroll=2)


def on_each_device(n):
    body = lambda x: jax.lax.psum(x * n, "x") + x / (n + 9) + n
    return jax.shard_map(body, mesh=MESH, in_specs=jax.P("x"), out_specs=jax.P("x"))


def grad_of(make):
    return lambda n: jax.grad(lambda x: (make(n)(x) ** 2).sum())


PLACES = {
    "top level": lambda n: lambda x: x * n + (1 - n),
    "result": lambda n: lambda x: (n, np.float32(n), x),
    "fill": lambda n: lambda x: jnp.full((2, 3), n),
    "numpy scalar": lambda n: lambda x: x * np.float64(n) + np.array(n, "f"),
    "divisor": lambda n: lambda x: (x / (n + 3), 2.0 / (x + n), jnp.divide(n, n + 3)),
    "exponent": lambda n: lambda x: x ** (n + 0.01),
    "integer": lambda n: lambda x: (x.astype(int) * int(10 * n), x.astype(int) // int(9 * n + 40)),
    "index": lambda n: lambda x: jax.lax.dynamic_slice(x, (int(n * 4),), (2,)),
    "complex": lambda n: lambda x: x * (n + 1j),
    "low precision": lambda n: lambda x: (x.astype(jnp.bfloat16) * n, x.astype(jnp.float16) + n),
    "seed": lambda n: lambda x: jax.random.normal(jax.random.key(int(99 * n)), x.shape),
    "dropout": lambda n: lambda x: jax.random.bernoulli(jax.random.key(0), n / 2, (99,)),
    "library call": lambda n: lambda x: jnp.clip(jax.nn.leaky_relu(x - 2, n), -1 - n, 9),
    "inner jit": lambda n: lambda x: jax.jit(lambda y: y * n)(x) - n,
    "inner jit, twice": lambda n: lambda x: (f := jax.jit(lambda y: y * n))(f(x) + 1),
    "inner jit, donating": lambda n: lambda x: jax.jit(lambda y: y * n, donate_argnums=0)(x + 1),
    "ours inside": lambda n: lambda x: safetrain.jit(lambda y: y * n)(x),
    "scan": scanning,
    "nested scans": lambda n: in_scan(in_scan(jax.jit(lambda x: jnp.tanh(x * n)))),
    "while": counting_up_to,
    "vmapped while": lambda n: jax.vmap(counting_up_to(n)),
    "cond": lambda n: lambda x: jax.lax.cond(x[0] > n, lambda: x * n, lambda: x - 2 * n),
    "switch": lambda n: (
        lambda x: jax.lax.switch(x[0].astype(int), [jnp.sin, lambda y: y + n, lambda y: y * n], x)
    ),
    "remat": grad_of(lambda n: jax.checkpoint(lambda x: jnp.sin(x * n))),
    "remat with a policy": lambda n: jax.checkpoint(lambda x: x * n, policy=lambda *a, **k: True),
    "remat by argument": grad_of(
        lambda n: lambda x: jax.checkpoint(lambda a, b: a * b * n, prevent_cse=(True, False))(x, x)
    ),
    "gradient of a scan": grad_of(lambda n: in_scan(lambda x: jax.nn.relu(x * n) + n)),
    "user's rule": with_rule,
    "gradient by a user's rule": grad_of(with_rule),
    "gradient by a user's vjp": grad_of(with_cotangent),
    "shard_map": on_each_device,
    "gradient of shard_map": grad_of(on_each_device),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_number_anywhere_becomes_an_argument(place):
    assert_shared(PLACES[place])


@pytest.mark.parametrize("place", ["top level", "nested scans", "cond", "divisor", "remat"])
def test_with_64_bits_and_strict_promotion(place):
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        numbers = [1 + i * 1e-12 for i in (1, 2, 3, 4)]
        assert_shared(PLACES[place], numbers, np.arange(1.0, 5.0), rtol=1e-14, atol=0)


def test_under_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=DEVICES)):
        x = jax.device_put(X, jax.P("x"))
        auto = lambda n: jax.sharding.auto_axes(lambda x: x / n, out_sharding=jax.P("x"))
        manual = lambda n: jax.shard_map(in_scan(lambda x: x * n), out_specs=jax.P("x"))
        for make in (PLACES["top level"], PLACES["result"], PLACES["remat"], auto, manual):
            assert_shared(make, (2.0, 3.0, 5.0), x)


def test_with_shardings_and_on_another_device():
    split = jax.NamedSharding(MESH, jax.P("x"))
    options = {"in_shardings": split, "out_shardings": split}
    assert_shared(PLACES["top level"], jit_options=options)
    assert_shared(PLACES["inner jit"], x=jax.device_put(X, DEVICES[2]))


def test_donation_still_takes_the_argument_alone():
    for n in NUMBERS:
        f, a, b = safetrain.jit(lambda a, b: a + b * n, donate_argnums=1), X + 0, X + 0
        assert_same([f(a, b), f(a, X + 0)], [X + X * n] * 2)
        assert (a.is_deleted(), b.is_deleted()) == (False, True)


EDGES = {
    "floats": [2.0, 3.0, 0.0, -0.0, float("inf"), float("nan"), 1e-30, 3e38],
    "int32": [np.int32(n) for n in (2, 3, 2**24 + 1, 2**31 - 1, -(2**31))],
    "uint32": [np.uint32(n) for n in (2, 3, 2**32 - 1)],
    "int8": [np.int8(n) for n in (2, 3, -128)],
}


@pytest.mark.parametrize("kind", EDGES)
def test_every_bit_of_a_number_survives(kind):
    make = lambda n: lambda x: (jnp.where(x > 0, n, 1), n)
    for i, n in enumerate(EDGES[kind]):
        with compiles() as names:
            ours = safetrain.jit(make(n))(X)
        assert i < 2 or n == 0 or not np.isfinite(n) or not names
        bits = lambda tree: [(jax.typeof(x), np.asarray(x).tobytes()) for x in tree]
        assert bits(ours) == bits(jax.jit(make(n))(X))


def test_a_staircase_steps_where_jaxs_does():
    counts = np.arange(2000, dtype=np.int32)
    assert_shared(lambda n: lambda c: jnp.floor(c / n), range(39, 50), counts, rtol=0, atol=0)


to_zero = optax.polynomial_schedule(0.1, 0.0, power=0.9, transition_steps=10)
DIVISIONS = {
    "by a literal": lambda n: lambda x: jnp.floor(jnp.float32(n) / 41),
    "a schedule's end": lambda n: lambda x: jnp.isnan(to_zero(n - 31)),
    "of a range": lambda n: lambda x: jnp.floor(jnp.arange(2000) / n),
    "in an inner jit": lambda n: lambda x: jax.jit(lambda a, b: jnp.floor(a / b))(x, n),
    "both in an inner jit": lambda n: lambda x: jax.jit(lambda a: jnp.floor(a / 41))(n),
    "by a range": lambda n: lambda x: (x / jnp.arange(2000) == 1, x + n),
    "by a scaled range": lambda n: lambda x: x * n / (jnp.arange(2000.0) * n) == 1,
    "beside a callback": lambda n: (
        lambda x: (x / jnp.arange(2000) == 1, jax.debug.callback(lambda: None))
    ),
}


@pytest.mark.parametrize("name", DIVISIONS)
def test_a_division_rounds_as_it_does_with_literals(name):
    numbers = 39, 40, 41, 47, 82
    # Whether XLA divides a constant exactly depends on the order of its passes, so those compile.
    special = (
        numbers if name in ("by a literal", "both in an inner jit", "a schedule's end") else ()
    )
    x = np.arange(2000, dtype="f")
    assert_shared(DIVISIONS[name], numbers, x, special=special, rtol=0, atol=0)


def test_numbers_that_were_equal_may_part():
    make = lambda a, b: lambda x: x * a + b
    pairs = [(1.5, 1.5), (2.5, 2.5), (3.5, 3.5), (4.5, 5.5), (6.5, 6.5), (7.5, 8.5)]
    counts = []
    for a, b in pairs:
        with compiles() as names:
            result = safetrain.jit(make(a, b))(X)
        counts.append(len(names))
        np.testing.assert_array_equal(result, np.array(X) * a + b)
    assert counts == [1, 1, 0, 1, 0, 0]


@given(st.lists(st.tuples(*[st.sampled_from([0.5, 1.0, 2.0, 4.0])] * 3), min_size=4, max_size=6))
def test_living_functions_keep_their_own_numbers(trials):
    make = lambda a, b, c: lambda x: in_scan(lambda y: y * a + b)(x) / c + a
    functions = [safetrain.jit(make(*trial)) for trial in trials]
    for f, (a, b, c) in [*zip(functions, trials, strict=True)] * 2:
        np.testing.assert_array_equal(f(X), ((np.array(X) * a + b) * a + b) / c + a)


def test_a_number_that_sets_a_shape_or_a_length_is_another_program():
    make = lambda n: lambda x: (jnp.ones(n) * n, jax.lax.fori_loop(0, n, lambda i, y: y * 2, x))
    for n in (1, 2, 3, 2):
        assert_same(safetrain.jit(make(n))(X), make(n)(X))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: jax.vmap(lambda x: f(x * X)),
        lambda f: jax.jit(lambda x: f(x)),
        lambda f: lambda x: f.lower(x).compile()(x),
        lambda f: lambda x: jax.export.export(f)(x).call(x),
    ],
    ids=["grad", "vmap", "jit", "lower", "export"],
)
@pytest.mark.parametrize("called_first", [False, True])
def test_transformations_see_the_functions_own_numbers(transform, called_first):
    make = lambda n: in_scan(lambda x: jax.nn.relu(x - n) * n)
    for n in (0.5, 1.5, 2.5):
        f = safetrain.jit(make(n))
        if called_first:
            f(X)
        assert_same(transform(f)(X), transform(jax.jit(make(n)))(X))


def test_the_gradient_of_a_fresh_function_with_new_numbers_compiles_nothing():
    make = lambda n: lambda x: jax.nn.softplus(jax.nn.relu(x - n) * n).sum()
    for i, n in enumerate((0.5, 1.5, 2.5, 3.5)):
        with compiles() as names:
            ours = jax.grad(safetrain.jit(make(n)))(X)
        assert i < 2 or not names
        assert_same(ours, jax.grad(make(n))(X))


def rounded_otherwise(n):
    """XLA computes a constant while it compiles, by another method than when it runs.

    Which of these then round otherwise depends on its version and the processor. One is enough.
    """
    return lambda x: jnp.stack(
        [
            x * jnp.tanh(jnp.arange(1000.0) * n / 999),
            x * jax.lax.erf(n),
            x * (jnp.float32(n) * n - 0.49),
            x * n * 1.7,
        ]
    )


def test_the_first_program_is_jaxs_to_the_bit_and_so_is_any_without_sharing():
    x = np.random.default_rng(0).normal(size=1000).astype("f")
    is_jaxs = lambda n: np.array_equal(
        safetrain.jit(rounded_otherwise(n))(x), jax.jit(rounded_otherwise(n))(x)
    )
    assert [is_jaxs(n) for n in (0.3, 0.7, 0.3)] == [True, False, True]
    safetrain.configure_cache(share_numbers=False)
    assert all(is_jaxs(n) for n in (0.3, 0.7, 0.9))
    with no_compiles():
        safetrain.jit(rounded_otherwise(0.7))(x)


def test_debug_nans_finds_the_users_line():
    for n in (0.0, 0.5):
        safetrain.jit(lambda x: jnp.log(x - n))(X)
    with jax.debug_nans():
        for n in (0.1, 0.2, 0.3):
            safetrain.jit(lambda x: jnp.log(x - n))(X)
        with pytest.raises(FloatingPointError, match="log"):
            safetrain.jit(lambda x: jnp.log(x - 9.0))(X)


# Wherever the core is used. Each gives a trial's result, on upstream or on ours.

PARAMS, DATA = {"w": np.linspace(-1, 1, 4, dtype="f")}, np.arange(32, dtype="f").reshape(8, 4) / 32


def optimizer(ox, n):
    schedule = ox.warmup_cosine_decay_schedule(0.0, n / 7, 2 + int(10 * n), 30 + int(90 * n))
    return ox.adamw(schedule, b1=0.81 + n / 11, weight_decay=n / 13)


def smoothed_loss(n):
    return lambda params, x: ((x @ params["w"] - n / 3) ** 2).mean()


def by_hand(n, steps=3):
    tx, params = optimizer(optax, n), PARAMS
    state = tx.init(params)

    @jax.jit
    def step(params, state):
        updates, state = tx.update(jax.grad(smoothed_loss(n))(params, DATA), state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(steps):
        params, state = step(params, state)
    return params


def by_fit(n):
    return safetrain.fit(smoothed_loss(n), PARAMS, optimizer(optax, n), DATA, 3, 8).params


def by_train_step(n):
    step = safetrain.train_step(smoothed_loss(n), optimizer(optax, n))
    state = step.init(PARAMS)
    for _ in range(3):
        state, _ = step(state, DATA)
    return state.params


def by_unjitted_optimizer(n):
    tx, params = optimizer(safetrain.optax, n), jax.device_put(PARAMS)
    state = tx.init(params)
    for _ in range(3):
        updates, state = tx.update(jax.grad(smoothed_loss(n))(params, DATA), state, params)
        params = safetrain.optax.apply_updates(params, updates)
    return params


def discounted(lax, n):
    return lax.scan(lambda total, reward: (reward + n * total,) * 2, 0.0, X, reverse=True)


class Tempered(nn.Module):
    temperature: float

    def __call__(self, x):
        return nn.softmax(x / self.temperature)


def predicted(n):
    with safetrain.inference(Tempered(n), {}) as predict:
        return predict(X)


annealed = safetrain.jit(lambda x, n: jax.nn.softmax(x / n), static_argnums=1)
USERS = {
    "fit": (by_fit, by_hand),
    "train_step": (by_train_step, by_hand),
    "optimizer": (by_unjitted_optimizer, by_hand),
    "lax": (functools.partial(discounted, safetrain.lax), functools.partial(discounted, jax.lax)),
    "inference": (predicted, lambda n: Tempered(n).apply({}, X)),
    "static argument": (lambda n: annealed(X, n), lambda n: jax.nn.softmax(X / n)),
}


@pytest.mark.parametrize("user", USERS)
def test_a_sweep_compiles_nothing_from_its_third_trial(user):
    ours, theirs = USERS[user]
    for i, n in enumerate((0.13, 0.37, 0.59, 0.71)):
        with compiles() as names:
            result = ours(n)
        assert i < 2 or not names, names
        assert_same(result, theirs(n), rtol=1e-4)


@pytest.mark.full
def test_a_sweep_over_dropout_rates_fits_as_it_does_without_sharing():
    def trial(i):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.11 + i / 9, rngs=rngs))
        loss = lambda model, x: (model(x) ** 2).mean()
        return safetrain.fit(loss, model, optimizer(optax, 0.1 + i / 7), DATA, 3, 4).history

    trial(0), trial(1)
    with no_compiles():
        shared = trial(2)
    safetrain.configure_cache(share_numbers=False)
    assert_same(shared, trial(2))


def test_a_slower_program_with_a_callback_gets_its_literals_back():
    seen, x = [], jnp.arange(200_000)

    def make(n):
        def remainders(x):
            jax.debug.callback(lambda value: seen.append(int(value)), x[7] % n)
            return x % n

        return safetrain.jit(remainders)

    make(3)(x)
    f = make(5)
    with compiles() as names:
        assert [int(np.asarray(f(x))[7]) for _ in range(30)] == [2] * 30
    jax.effects_barrier()
    assert len(names) == 2  # With the divisor as an argument, and then as a literal.
    assert sorted(seen) == [1] + [2] * 30
