"""What the cache and a living function keep, and for how long."""

import dataclasses
import gc
import io
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import safetrain
from tests.optional_nnx import nnx
from tests.probes import assert_same, compiles, gc_off, live_bytes, live_programs, no_compiles

pytestmark = [
    pytest.mark.usefixtures("empty_cache"),
    pytest.mark.filterwarnings("ignore::safetrain.RecompileWarning"),
]
X = jnp.arange(1.0, 5.0)


def call_a_fresh(n):
    """Each `n` has a program of its own."""
    return safetrain.jit(lambda x: jnp.broadcast_to(x, (n, 4)))(X)


def test_programs_that_are_used_once_do_not_pile_up():
    with gc_off():
        before = live_programs()
        for n in range(20):
            call_a_fresh(n)
        assert live_programs() - before == safetrain.cache_info().size == 8


def test_fewer_long_programs_are_kept_after_one_use():
    def long(n, x):
        for _ in range(400):
            x = jax.lax.neg(x)
        return jnp.broadcast_to(x, (n, 4))

    with gc_off():
        before = live_programs()
        for n in range(5):
            safetrain.jit(lambda x: long(n, x))(X)
        assert live_programs() - before == safetrain.cache_info().size == 3


@pytest.mark.full
def test_a_rotation_compiles_nothing_from_its_third_round_even_among_programs_used_once():
    counts = []
    for turn in range(4):
        with compiles() as names:
            for n in range(16):
                call_a_fresh(n)
        counts.append(len(names))
        for n in range(10):
            call_a_fresh(100 + 10 * turn + n)
    assert counts == [16, 16, 0, 0]


def test_the_bound_in_bytes_counts_a_programs_length_and_applies_at_once():
    for n in range(4):
        call_a_fresh(n)
    small = safetrain.cache_info().nbytes // 4
    safetrain.configure_cache(max_bytes=3 * small)
    info = safetrain.cache_info()
    assert (info.size, info.nbytes, info.max_bytes) == (3, 3 * small, 3 * small)
    long = lambda: safetrain.jit(lambda x: [x := -x for _ in range(400)][-1])(X)
    long()
    assert safetrain.cache_info().size == 1
    with no_compiles():
        long()


@pytest.mark.parametrize(
    "options",
    [{"max_programs": 0}, {"max_bytes": -1}, {"max_bytes": "1GB"}, {"share_numbers": "no"}],
)
def test_a_bad_option_is_named_and_changes_nothing(options):
    before = safetrain.configure_cache()
    with pytest.raises(safetrain.InvalidArgumentError, match=next(iter(options))):
        safetrain.configure_cache(**{"max_programs": 5, **options})
    assert safetrain.configure_cache() == before


def test_a_bound_may_be_written_as_a_float():
    safetrain.configure_cache(max_bytes=2e9)
    assert safetrain.cache_info().max_bytes == 2_000_000_000


def test_clear_cache_frees_ours_and_leaves_jaxs():
    ours, theirs = safetrain.jit(lambda x: x * 11), jax.jit(lambda x: x * 12)
    ours(X), theirs(X)
    with gc_off():
        before = live_programs()
        safetrain.clear_cache()
        assert live_programs() == before - 1
    with compiles() as names:
        assert (ours(X)[0], theirs(X)[0]) == (11, 12)
    assert sum("lambda" in name for name in names) == 1


@pytest.mark.parametrize("options", [{}, {"static_argnums": 1}])
def test_a_functions_clear_cache_frees_what_it_alone_used(options):
    f, g = (safetrain.jit(lambda x, n: x * 3 - n, **options) for _ in range(2))
    with gc_off():
        before = live_programs()
        f(X, 1), f(1.0, 1), g(X, 1)
        assert live_programs() == before + 2
        f.clear_cache()
        assert live_programs() == before + 1
    with no_compiles():
        assert_same(g(X, 1), f(X, 1))


@pytest.mark.parametrize("jit", [safetrain.jit, jax.jit], ids=["ours", "jax"])
def test_jaxs_clear_caches_frees_programs_and_copies_of_captured_arrays(jit):
    table = np.ones(100_000, "f")
    f = jit(lambda x: (x * table).sum())
    gc.collect()
    before = live_bytes()
    for _ in range(3):
        assert f(np.float32(2)) == 200_000
        programs = live_programs()
        jax.clear_caches()
        gc.collect()
        assert live_programs() < programs
    assert live_bytes() <= before + (0 if jit is safetrain.jit else table.nbytes)
    assert safetrain.cache_info().size == 0


class Net(nnx.Module):
    def __init__(self, seed):
        self.linear = nnx.Linear(4, 8192, rngs=nnx.Rngs(seed))
        self.act = lambda h: jnp.tanh(h) / self.linear.in_features

    def __call__(self, x):
        return self.act(self.linear(x))


@pytest.mark.parametrize("jit", [safetrain.jit, jax.jit], ids=["ours", "a planted leak"])
def test_a_living_function_pins_no_dropped_model(jit):
    forward, kept = jit(lambda model, x: model(x)), Net(0)
    forward(kept, X)
    gc.collect()
    before = live_bytes()
    for seed in range(5):
        assert_same(forward(model := Net(seed), X), model(X))
    del model
    gc.collect()
    assert (live_bytes() == before) == (jit is safetrain.jit)
    with no_compiles():
        assert_same(forward(kept, X), kept(X))


def test_a_living_model_is_not_traced_again_after_a_collection():
    traces, model = [], Net(0)
    forward = safetrain.jit(lambda model, x: traces.append(1) or model(x))
    for _ in range(3):
        forward(model, X)
        gc.collect()
    assert len(traces) == 1


def test_a_file_in_a_remembered_structure_is_not_closed_by_a_collection():
    @dataclasses.dataclass(frozen=True)
    class Config:
        log: object = dataclasses.field(compare=False)

    step, model = safetrain.jit(lambda state: state), Net(0)
    for _ in range(2):
        state = step(TrainState(0, model.act, X, Config(io.StringIO()), None))
        assert not state.tx.log.closed
        del state
        gc.collect()


@pytest.mark.parametrize("ox", [optax, safetrain.optax], ids=["optax", "ours"])
def test_a_living_step_pins_no_dropped_optimizer(ox):
    step = safetrain.jit(lambda state: state.apply_gradients(grads=state.params))
    refs = []
    for i in range(4):
        table, model = jnp.full(50_000, 0.25 * i), nn.Dense(1)
        tx = ox.sgd(lambda count, table=table: table[count])
        state = step(TrainState.create(apply_fn=model.apply, params={"w": X}, tx=tx))
        assert_same(state.params, {"w": X * (1 - 0.25 * i)})
        refs += map(weakref.ref, (table, model, tx.update))
    del table, model, tx, state
    gc.collect()
    assert [ref() for ref in refs] == [None] * 12


def test_an_optimizer_keeps_its_program_while_it_lives_and_no_longer():
    def used(n):
        tx, params = safetrain.optax.sgd(0.1, momentum=0.9), jax.device_put(np.ones(n, "f"))
        state = optax.TraceState(params), optax.EmptyState()
        tx.update(params, state)
        return lambda: tx.update(params, state)

    living = used(1)
    gc.collect()
    before = live_programs()
    for n in range(2, 22):
        used(n)
    gc.collect()
    assert live_programs() == before + 8
    with no_compiles():
        living()
