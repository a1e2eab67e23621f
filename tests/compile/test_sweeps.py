"""Numbers as arguments from the first program, and what one shape teaches the others."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import portpicker
import pytest
from jax.experimental.layout import Layout, with_layout_constraint

import safetrain
from safetrain._compile import matching
from tests.compile.test_numbers import PLACES, X, rounded_otherwise
from tests.probes import assert_same, compiles, no_compiles, python

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def always():
    safetrain.configure_cache(share_numbers="always")


@pytest.mark.full
@pytest.mark.parametrize("name", PLACES)
def test_always_gives_jaxs_results_wherever_the_number_is(always, name):
    for number in (0.6, 1.9, 0.0):
        assert_same(safetrain.jit(PLACES[name](number))(X), jax.jit(PLACES[name](number))(X))


def test_always_compiles_for_the_first_trial_alone(always):
    def trial(rate, steps, seed):
        tx = optax.adamw(optax.linear_schedule(rate, rate / 7, steps), weight_decay=rate * 3)
        noisy = lambda x: x + jax.random.uniform(jax.random.key(seed), x.shape)
        return lambda x: tx.update(noisy(x), tx.init(x), x)[0]

    safetrain.jit(trial(0.01, 100, 5))(X)
    with no_compiles():
        result = safetrain.jit(trial(0.03, 250, 6))(X)
    assert_same(result, jax.jit(trial(0.03, 250, 6))(X))


@pytest.mark.parametrize(("mode", "is_repeatable"), [("always", True), (True, False)])
def test_a_trial_has_the_same_bits_first_last_and_alone(mode, is_repeatable):
    safetrain.configure_cache(share_numbers=mode)
    x, results = np.random.default_rng(0).normal(size=1000).astype("f"), set()
    for order in [0.7], [0.7, 0.3], [0.3, 1.7, 0.0, 0.7]:  # At 1.7, two numbers are equal.
        safetrain.clear_cache()
        found = {n: safetrain.jit(rounded_otherwise(n))(x) for n in order}
        results.add(np.asarray(found[0.7]).tobytes())
    assert (len(results) == 1) == is_repeatable


@pytest.mark.parametrize("use", [lambda n, k: n // k, lambda n, k: n.at[k].set(n[0])])
def test_always_keeps_a_slower_use_literal_unless_it_is_tiny(always, use):
    for shape, programs in ((9,), 1), ((9, 4000), 3):
        safetrain.clear_cache()
        n = np.arange(np.prod(shape), dtype="i").reshape(shape)
        for k in (3, 5, 7):
            f = safetrain.jit(lambda n: use(n, k))
            np.testing.assert_array_equal(f(n), use(jnp.asarray(n), k))
        with no_compiles():  # No later call moves to another program.
            [f(n) for _ in range(2000)]
        assert safetrain.cache_info().compiles == programs


@pytest.mark.parametrize(
    "binning",
    [
        lambda x: jnp.digitize(x, jnp.linspace(-20, 20, 41)),
        lambda x: (jnp.linspace(-10, 10, 51) >= x[:, None]).sum(1),
        lambda x: jnp.histogram(x / 10, 14, range=(-0.7, 0.7))[0],
        lambda x: jnp.histogram((jnp.tile(x, 9) / 255 - 0.485) / 0.07, 20)[0],
        lambda x: jnp.argmin(abs(x[:, None] / 100 - jnp.linspace(-0.1, 0.1, 11)), 1),
        lambda x: x[-1] * jnp.sign(jnp.arange(11) / 10 - 0.5),
        lambda x: jnp.count_nonzero(x[-1] * (1 - jnp.arange(11) / 10)),
    ],
)
def test_values_on_the_edge_of_a_bin_stay_in_jaxs_bin(always, binning):
    x = np.arange(-20, 21, dtype="f")
    np.testing.assert_array_equal(safetrain.jit(binning)(x), jax.jit(binning)(x))


def scan_over(rates, w):
    return jax.lax.scan(lambda w, rate: (w - rate * w, None), w, rates)[0]


@pytest.mark.parametrize("mode", [True, "always"])
@pytest.mark.parametrize(
    "table",
    [
        lambda n: optax.polynomial_schedule(0.01, 0, 0.9, n)(jnp.arange(n + 1)),
        lambda n: jnp.sqrt(1 - jnp.arange(1, n + 1) * (1 / n)),
        lambda n: jnp.sign(jnp.cumsum(jnp.ones(n)) / n - 0.5) / 4,
        lambda n: jnp.arccos(2 * jnp.arange(n + 1) / n - 1) / 4,
    ],
)
def test_a_grid_ends_where_jaxs_does(mode, table):
    safetrain.configure_cache(share_numbers=mode)
    for n in (20, 10, 30):
        train = lambda w: scan_over(table(n), w)
        expected = jax.jit(train)(1.0)
        assert np.isfinite(expected)
        assert_same(safetrain.jit(train)(1.0), expected)


@pytest.mark.parametrize(
    "trial",
    [
        lambda rate: lambda x: scan_over(rate * 0.9 ** jnp.arange(10), x),
        lambda rate: lambda x: jax.nn.softmax(jnp.where(x > 0, x / rate, -1e9)),
        lambda rate: lambda x: x * rate + rate * jnp.eye(len(x)),
    ],
)
def test_a_rate_is_shared_beside_a_grid_or_a_mask(always, trial):
    safetrain.jit(trial(0.03))(X)
    with no_compiles():
        result = safetrain.jit(trial(0.07))(X)
    assert_same(result, jax.jit(trial(0.07))(X))


@pytest.mark.parametrize(
    "logits",
    [
        lambda x, mask: jnp.where(mask, x, -1e9) / 0.07,
        lambda x, mask: -jnp.where(mask, x * x, 1e9) / 0.03,
    ],
)
def test_a_row_that_is_masked_and_then_scaled_stays_finite(always, logits):
    x, mask = np.random.default_rng(0).normal(size=(8, 8)).astype("f"), np.tri(8, k=-1, dtype=bool)
    loss = lambda x, mask: jax.nn.logsumexp(logits(x, mask), 1)
    expected = jax.jit(loss)(x, mask)
    assert np.isfinite(expected).all()
    assert_same(safetrain.jit(loss)(x, mask), expected)


def test_a_result_has_the_layout_that_the_function_asks_for(always):
    f, x = lambda x: with_layout_constraint(x * 0.3, Layout((1, 0))), jnp.ones((4, 8))
    assert safetrain.jit(f)(x).format == jax.jit(f)(x).format != x.format


def test_a_change_of_mode_forgets_the_other_modes_programs():
    f = safetrain.jit(lambda x: x * 0.3)
    for mode in ("always", True, "always", False, "always"):
        f(X)
        safetrain.configure_cache(share_numbers=mode)
        assert safetrain.cache_info().size == 0
    f(X)
    assert safetrain.configure_cache(share_numbers="always")["share_numbers"] == "always"
    assert safetrain.cache_info().size == 1


def step_of(rate, seed=3):
    def step(w):
        noise = jax.random.uniform(jax.random.key(seed), w.shape)
        return w - rate * jax.grad(lambda w: jnp.mean(jnp.tanh(w * noise)))(w)

    return step


@pytest.mark.parametrize(("mode", "most"), [(True, 10), ("always", 9)])
def test_twenty_trials_over_nine_shapes(mode, most):
    safetrain.configure_cache(share_numbers=mode)
    shapes = list(itertools.product((5, 7, 11), (13, 17, 19)))
    with compiles() as names:
        for i, rate in enumerate(np.linspace(0.01, 0.09, 20).tolist()):
            result = safetrain.jit(step_of(rate))(w := np.ones(shapes[i % 9], "f"))
    assert len(names) <= most
    assert_same(result, jax.jit(step_of(rate))(w))


def test_a_whole_number_that_has_varied_in_one_shape_is_known_for_the_next():
    seeds = itertools.count(100)
    with compiles() as names:
        for width in (5, 5, 6, 6, 7, 7):
            safetrain.jit(step_of(0.1, next(seeds)))(np.ones(width, "f"))
    assert len(names) == 4


def test_a_size_is_not_taken_for_a_number_that_varies():
    f = safetrain.jit(lambda x: x - 0.3 * x.mean())
    for length in (5, 6, 7):
        f(np.ones(length, "f"))
    programs = [each.program for each in f._dispatcher.specializations()]
    assert len(programs) == 3 and not any(matching._has_slots(x.pattern) for x in programs)


@pytest.mark.parametrize("mode", [True, "always"])
def test_ever_new_shapes_are_not_kept_as_a_sweeps_are(mode, monkeypatch):
    safetrain.configure_cache(share_numbers=mode)
    monkeypatch.setattr(matching, "_SHAPES_OF_A_SWEEP", 3)
    for length in range(3, 23):
        safetrain.jit(lambda x: x * (1 / length))(np.ones(length, "f"))
    assert safetrain.cache_info().size <= 3 + 8


DISTRIBUTED = """
import sys, jax, numpy as np, safetrain
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
split = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
x = jax.make_array_from_callback((4,), split, np.arange(4, dtype="f").__getitem__)
for rate in (0.25, 0.75, 1.5):
    print("SUM", float(safetrain.jit(lambda x: (x * rate).sum())(x)), flush=True)
print("COMPILES", safetrain.cache_info().compiles)
"""


@pytest.mark.full
def test_the_processes_of_a_job_share_numbers_and_store_no_collective(tmp_path):
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    command = "-m", "safetrain", f"--cache={tmp_path}", "-c", DISTRIBUTED, address
    job = [python(*command, i, start=True, JAX_PLATFORMS="cpu") for i in (0, 1)]
    for process in job:
        output = process.communicate(timeout=300)[0]
        found = [line for line in output.splitlines() if line.startswith(("SUM", "COMPILES"))]
        assert found == ["SUM 1.5", "SUM 4.5", "SUM 9.0", "COMPILES 1"], output
    assert list(tmp_path.iterdir()) and not list(tmp_path.glob("*/*lambda*"))
