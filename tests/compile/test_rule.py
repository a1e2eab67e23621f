"""Sharing a number changes the last bits of a float, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import safetrain
from tests.probes import assert_same, compiles, no_compiles

pytestmark = pytest.mark.usefixtures("empty_cache")
EDGES = np.array([1.0, 2.0, np.inf, -0.0, 100.0, 1e30], "f")
COUNTS = np.arange(2000, dtype="f")


def after_a_sweep(make, number, x, earlier=(1.5, 0.3)):
    """The function for `number`, called once, and how many compiles that call took."""
    for each in earlier:
        safetrain.jit(make(each))(x)
    f = safetrain.jit(make(number))
    with compiles() as names:
        f(x)
    return f, len(names)


def program_of(f):
    (specialization,) = f._dispatcher.specializations()
    return specialization.program


# Each is a form, and the number around which XLA simplifies it.
SIMPLIFIED = {
    "a mask's weight": (lambda x, w: w * (x < 9) * x, 1.0),
    "a mask's divisor": (lambda x, w: x * ((x < 9) / w), 1.0),
    "a sum with zero": (lambda x, c: 1 / (x + c), 0.0),
    "log of exp": (lambda x, c: jnp.log(jnp.exp(x) + c), 0.0),
    "root of a square": (lambda x, c: jnp.sqrt(x * x + c), 0.0),
    "a square": (lambda x, p: abs(x) ** p, 2.0),
    "a root": (lambda x, p: abs(x) ** p, 0.5),
    "a remainder": (lambda x, k: x % k, 1.0),
    "an infinite bound": (lambda x, c: jnp.minimum(x, c), np.inf),
    "a difference that is one": (lambda x, c: (3 - jnp.asarray(c)) * (x < 9) * x, 2.0),
    "a term that is off": (lambda x, w: jnp.where(jnp.asarray(w) > 1, jnp.sort(x), x), 0.0),
}
ROUTES = {
    "directly": lambda form, x, c: form(x, c),
    "captured": lambda form, x, c: form(x, jnp.asarray(c)),
    "checkpoint": lambda form, x, c: jax.checkpoint(form)(x, c),
    "cond": lambda form, x, c: lax.cond(x[1] > 0, form, lambda x, c: x, x, c),
    "scan": lambda form, x, c: lax.scan(lambda c, row: (c, form(row, c)), c, x[None])[1],
    "map": lambda form, x, c: lax.map(lambda row, c=jnp.asarray(c): form(row, c), x[None]),  # noqa: B008
}


def routed(route, form):
    def make(number):
        number = jnp.float32(number) if route == "captured" else number
        return lambda x: ROUTES[route](form, x, number)

    return make


@pytest.mark.parametrize("route", ["directly", "captured", "checkpoint"])
@pytest.mark.parametrize("name", SIMPLIFIED)
def test_a_value_that_xla_simplifies_gives_jaxs_bits(name, route):
    form, number = SIMPLIFIED[name]
    make = routed(route, form)
    f, _ = after_a_sweep(make, number, EDGES, earlier=(1.5, 1.7))
    assert np.asarray(f(EDGES)).tobytes() == np.asarray(jax.jit(make(number))(EDGES)).tobytes()


@pytest.mark.parametrize("name", SIMPLIFIED)
def test_that_trial_compiles_once_and_the_sweep_goes_on(name):
    form, number = SIMPLIFIED[name]
    make = routed("directly", form)
    assert after_a_sweep(make, number, EDGES, earlier=(1.5, 1.7))[1] == 1
    with no_compiles():
        safetrain.jit(make(1.9))(EDGES)


@pytest.mark.parametrize("route", ROUTES)
def test_whole_numbers_stay_the_same_on_every_route(route):
    make = routed(route, lambda n, k: jnp.floor(n / k))
    for k in 3.0, 5.0, 41.0, 47.0, 55.0, 61.0:
        np.testing.assert_array_equal(safetrain.jit(make(k))(COUNTS), jax.jit(make(k))(COUNTS))


def test_a_term_that_is_switched_off_is_not_in_the_program():
    make = lambda w: lambda x: jnp.where(jnp.asarray(w) > 0.25, jnp.sort(x) * w, x)

    def has_sort(w):
        f, _ = after_a_sweep(make, w, EDGES)
        with no_compiles():  # So this is the shared program, and not one that JAX compiles now.
            return " sort(" in f.lower(EDGES).compile().as_text()

    assert [has_sort(w) for w in (0.7, 0.1)] == [True, False]
    assert after_a_sweep(make, 0.2, EDGES)[1] == 0


def test_a_slower_use_is_shared_until_a_compile_would_have_been_cheaper():
    make, n = lambda k: lambda n: n // k, np.arange(100_000, dtype=np.int32)
    f, count = after_a_sweep(make, 7, n, earlier=(3, 5))
    shared = program_of(f)
    assert count == 0
    with compiles() as names:
        for _ in range(100):
            np.testing.assert_array_equal(f(n), n // 7)
    assert len(names) == 1 and program_of(f) is not shared
    with no_compiles():
        for k in range(9, 20):
            np.testing.assert_array_equal(safetrain.jit(make(k))(n), n // k)


LOGITS = np.linspace(-2, 2, 12, dtype="f").reshape(3, 4)


def trained(tx, loss=lambda w: (w**2).sum()):
    def step(w):
        state = tx.init(w)
        state = jax.tree.map(lambda leaf: leaf + (w[0, 0] < 0).astype(leaf.dtype), state)
        return tx.update(jax.grad(loss)(w), state, w)[0]

    return step


def smoothed(alpha):
    labels = lambda: optax.smooth_labels(jnp.eye(3, 4), alpha)
    return lambda w: optax.softmax_cross_entropy(w, labels()).mean()


def dropped(rate):
    keep = lambda: jax.random.bernoulli(jax.random.key(0), 1 - rate, LOGITS.shape)
    return lambda w: (jnp.where(keep(), w / (1 - rate), 0) ** 2).sum()


SWEEPS = {
    "learning rate": lambda n: trained(optax.adam(n / 10)),
    "warm-up": lambda n: trained(
        optax.adam(optax.warmup_cosine_decay_schedule(0.0, 0.1, int(100 * n), 1000))
    ),
    "betas": lambda n: trained(optax.adam(0.1, b1=0.9 - n / 9, b2=0.999 - n / 99)),
    "weight decay": lambda n: trained(optax.adamw(0.1, weight_decay=n)),
    "clipping": lambda n: trained(optax.chain(optax.clip_by_global_norm(n), optax.clip(n / 2))),
    "dropout": lambda n: trained(optax.sgd(0.1), dropped(n)),
    "label smoothing": lambda n: trained(optax.sgd(0.1), smoothed(n)),
    "temperature": lambda n: jax.grad(lambda w: jax.nn.log_softmax(w / n)[:, 0].sum()),
    "an exponent": lambda n: jax.grad(lambda w: ((1 - jax.nn.sigmoid(w)) ** (1 + n)).sum()),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_an_ordinary_sweep_compiles_nothing_from_its_third_trial(name):
    for i, n in enumerate((0.13, 0.37, 0.59, 0.71)):
        with compiles() as names:
            ours = safetrain.jit(SWEEPS[name](n))(LOGITS)
        assert i < 2 or not names
        assert_same(ours, jax.jit(SWEEPS[name](n))(LOGITS), rtol=1e-4)


def test_an_annealed_static_exponent_compiles_only_at_its_special_values():
    f = safetrain.jit(lambda x, p: abs(x) ** p, static_argnums=1)
    compiling = []
    for p in (np.arange(10, 0, -1) / 4).tolist():
        with compiles() as names:
            result = f(LOGITS, p)
        compiling += [p] * len(names)
        assert_same(result, abs(LOGITS) ** p)
    assert compiling == [2.5, 2.25, 2.0, 1.0, 0.5]


STEPS, ONES = np.arange(11), np.ones(6, "f")


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    ("table", "form"),
    [
        (STEPS, lambda x, t: x[0] * jnp.sqrt(1 - t / 10)),
        (STEPS, lambda x, t: x[0] * (1 - t[1:] / 10) ** 0.9),
        (ONES, lambda x, w: w * (x < 9) * x),
        (ONES, lambda x, w: w[0] * (x < 9) * x),
    ],
)
def test_a_captured_table_stays_finite_where_jaxs_does(table, form, convert):
    table = convert(table)
    f = lambda x: form(x, jnp.asarray(table))
    expected = jax.jit(f)(EDGES)
    assert np.isfinite(expected).all()
    assert_same(safetrain.jit(f)(EDGES), expected)


def test_captured_arrays_that_change_share_a_program():
    def step(params, grads):
        return safetrain.jit(lambda: params - 0.1 * grads)()

    params, grads = jnp.array([0.0, 1.0, 2.0]), jnp.array([0.0, 0.3, 0.7])
    params = step(params, grads)
    with no_compiles():
        step(step(params, grads), params)


def batched_branch(n, k):
    return jax.vmap(lambda n: lax.cond(n > 0, lambda a, b: jnp.floor(a / b), jnp.minimum, n, k))(n)


def halves(n, scale):
    large = (n % 2 + 1000).astype(jnp.float16)
    return scale * large + scale * -large[::-1]


def poisson(n, rate):
    return jax.random.poisson(jax.random.key(n[0].astype(int)), rate, (20_000,))


@pytest.mark.parametrize(
    ("form", "number"),
    [
        (batched_branch, 41.0),
        (lambda n, k: jnp.floor(n[:, None] / jnp.stack([k, k])), 41.0),
        (lambda n, k: jnp.floor(n[:3] + jnp.stack([41.0, 10.0, 47.0]) / k), 41.0),
        (halves, 128.0),
        (poisson, 4100.0),
    ],
)
def test_whole_numbers_stay_the_same_where_xla_sees_further(form, number):
    make = routed("directly", form)
    f, _ = after_a_sweep(make, number, COUNTS, earlier=(5.0, 6.0))
    np.testing.assert_array_equal(f(COUNTS), jax.jit(make(number))(COUNTS))
