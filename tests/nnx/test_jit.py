"""What `nnx.jit` does better than upstream. `tests/differential` has what it does the same."""

import copy
import dataclasses
import gc
import pickle
import sys
import threading
import types
import weakref

import cloudpickle
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import safetrain
from safetrain import nnx
from safetrain._nnx import internals
from tests.probes import compiles, gc_not_due, gc_off, live_bytes, no_compiles, python

X = np.ones((2, 4), "f")
in_every_mode = pytest.mark.parametrize(
    "mode", [{}, {"graph": False}, {"graph_updates": False}], ids=["graph", "tree", "no_updates"]
)


class Net(nnx.Module):
    def __init__(self, seed=0, scale=1.5, width=4):
        rngs = nnx.Rngs(seed)
        self.linear, self.drop = nnx.Linear(4, width, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        self.activation = lambda x: jnp.tanh(x) * scale

    def __call__(self, x):
        return self.drop(self.activation(self.linear(x)))


def train(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


def forward(model, x):
    return model(x)


@nnx.jit
def importable(model, x):
    return model.linear(x)


@pytest.fixture
def walks(monkeypatch):
    """Grows whenever Flax takes a module apart, as a graph or as a pytree."""
    seen, sort = [], sorted
    counting = lambda *args, **kwargs: (seen.append(1), sort(*args, **kwargs))[1]
    monkeypatch.setattr(flax.nnx.pytreelib, "sorted", counting, raising=False)
    return seen


@in_every_mode
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"donate_argnums": (0, 1)},
        {"static_argnames": "label"},
        {"in_shardings": jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P())},
    ],
    ids=["plain", "donated", "static", "sharded"],
)
def test_a_repeated_call_does_not_walk_the_graph(walks, mode, options):
    for lib, does_walk in [(flax.nnx, True), (nnx, False)]:
        model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        step = lib.jit(lambda m, o, x, label: train(m, o, x), **mode, **options)
        step(model, optimizer, X, 1)  # Its arrays may come back with other shardings.
        first = step(model, optimizer, X, 1)
        walks.clear()
        assert step(model, optimizer, X, 1) != first
        assert bool(walks) == does_walk


def test_nor_do_modes_shapes_models_and_streams_that_alternate(walks):
    models = [nnx.Dropout(0.5), nnx.Dropout(0.5)]
    step = nnx.jit(lambda model, rngs, x: model(x, rngs=rngs))

    def round_():
        for model in models:
            for switch, x in [(model.train, X), (model.train, X[:1]), (model.eval, X)]:
                switch()
                rngs = nnx.Rngs(0)
                before = len(walks)
                step(model, rngs, x)
                yield len(walks) > before

    assert list(round_()) == [True] * 3 + [False] * 3
    gc.collect()
    assert not any(round_())


@dataclasses.dataclass
class Config:
    scale: float


@in_every_mode
@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: [1.0], sum, lambda x: x.append(2.0)),
        (lambda: ([1.0],), lambda x: x[0][0], lambda x: x[0].__setitem__(0, 3.0)),
        (lambda: {"a": 1.0}, lambda x: sum(x.values()), lambda x: x.update(b=2.0)),
        (lambda: [1.0] + [0.0] * 99, sum, lambda x: x.__setitem__(50, 2.0)),
        (lambda: {1.0}, sum, lambda x: x.add(2.0)),
        (lambda: Config(1.0), lambda x: x.scale, lambda x: setattr(x, "scale", 3.0)),
        (lambda: types.SimpleNamespace(a=1.0), lambda x: x.a, lambda x: setattr(x, "a", 3.0)),
    ],
    ids=["list", "nested", "dict", "long", "set", "dataclass", "namespace"],
)
def test_a_static_value_changed_in_place_is_seen(mode, make, read, change):
    for lib, expected in [(flax.nnx, 1.0), (nnx, 3.0)]:
        model, step = nnx.Module(), lib.jit(lambda model: read(model.setting), **mode)
        model.setting = make()
        assert [step(model), step(model)] == [1.0, 1.0]
        change(model.setting)
        assert step(model) == expected


def test_an_integer_is_not_taken_for_the_equal_float():
    model, step = nnx.Module(), nnx.jit(lambda model: jnp.asarray(model.number))
    for model.number in (1, 1, 1.0, True):
        assert step(model).dtype == jnp.asarray(model.number).dtype


def test_it_traces_once_though_the_function_changes_a_static_list():
    model, step = nnx.Module(), nnx.jit(lambda model: model.traces.append(1))
    model.traces = []
    for _ in range(3):
        step(model)
    assert model.traces == [1]


def test_a_variable_that_stores_in_its_own_way_is_asked_to():
    stored = []

    class Noting(nnx.Variable):
        def set_raw_value(self, value, **options):
            stored.append(1)
            super().set_raw_value(value, **options)

    variable, step = Noting(jnp.zeros(())), nnx.jit(lambda v: v.set_value(v[...] + 1))
    for _ in range(3):
        step(variable)
    assert (len(stored), variable[...]) == (3, 3)


def test_two_models_do_not_come_to_share_a_config():
    def scaled(model):
        model.count = getattr(model, "count", 0) + 1  # So that it goes Flax's way.
        return model.config.scale

    one, other, step = nnx.Module(), nnx.Module(), nnx.jit(scaled)
    one.config, other.config = Config(2.0), Config(2.0)
    step(one), step(other)
    one.config.scale = 7.0
    assert (step(one), step(other)) == (7.0, 2.0)


def test_a_variable_that_holds_a_tuple_takes_the_shortcut(walks):
    model = nnx.Module()
    model.cache = nnx.Cache((jnp.zeros(()), {"v": jnp.ones(())}))
    step = nnx.jit(lambda m: m.cache.set_value(jax.tree.map(lambda x: x + 1, m.cache.get_value())))
    step(model)
    walks.clear()
    step(model)
    assert (walks, model.cache.get_value()) == ([], (2, {"v": 3}))


@pytest.mark.full
def test_the_first_call_may_be_under_a_mesh():
    code = "import jax; from safetrain import nnx; jax.set_mesh(jax.make_mesh((2,), ('x',)))\n"
    code += "assert nnx.jit(lambda x: 2 * x)(1) == 2"
    python("-c", code, XLA_FLAGS="--xla_force_host_platform_device_count=2")


@in_every_mode
def test_a_sweep_compiles_nothing_from_its_third_trial(mode):
    def trial(step, i):
        model = Net(i, scale=1.5 + i)
        model.drop.rate = 0.1 + i / 16
        optimizer = nnx.Optimizer(model, optax.adam(lambda _: 0.01 * (i + 1)), wrt=nnx.Param)
        return [float(step(model, optimizer, X)) for _ in range(2)]

    ours = nnx.jit(train, **mode)
    trial(ours, 0), trial(ours, 1)
    with no_compiles():
        found = trial(ours, 2), trial(nnx.jit(train, **mode), 3)
    with compiles() as planted:
        expected = trial(flax.nnx.jit(train, **mode), 3)
    assert planted
    np.testing.assert_allclose(found[1], expected, rtol=1e-5)
    gc.collect()
    assert ours.jitted_fn._cache_size() == 0


@in_every_mode
def test_a_dropped_model_or_layer_is_freed_at_once(mode):
    step = nnx.jit(forward, **mode)
    model = Net(width=4096)
    for _ in range(3):
        step(model, X)
    with gc_off():
        step(model, X)
        kernel = weakref.ref(model.linear.kernel.get_raw_value())
        assert kernel() is not None
        model.linear = None
        assert kernel() is None


@in_every_mode
def test_a_model_whose_lambda_refers_to_it_is_freed(mode):
    def is_kept(step):
        model = Net()
        model.activation = lambda x: x * model.linear.in_features
        for _ in range(3):
            step(model, X)
        return weakref.ref(model)

    steps = flax.nnx.jit(forward, **mode), nnx.jit(forward, **mode)
    theirs, ours = map(is_kept, steps)
    gc.collect()
    assert (theirs() is not None, ours() is not None) == (True, False)


@pytest.mark.full
@in_every_mode
def test_the_arrays_in_a_dropped_models_lambda_go_when_the_next_model_comes(mode, monkeypatch):
    # A heap so small that one table is worth a collection. `test_call_costs.py` has larger heaps.
    monkeypatch.setattr(sys, "getallocatedblocks", lambda: 1 << 13)

    def tables_kept(step):
        def trial(number):
            model, table = Net(), jnp.full(1 << 15, number, "f")
            model.activation = lambda x: x * table.mean()
            step(model, X), step(model, X)
            return weakref.ref(table)

        tables = [trial(number) for number in range(4)]
        return sum(table() is not None for table in tables)

    with gc_not_due():
        assert tables_kept(flax.nnx.jit(forward, **mode)) == 4
        assert tables_kept(nnx.jit(forward, **mode)) <= 1
    with gc_off():  # No collection is started against the user's wish.
        assert tables_kept(nnx.jit(forward, **mode)) == 4


def test_steps_leave_no_garbage():
    model, step = Net(), nnx.jit(train)
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    step(model, optimizer, X), step(model, optimizer, X)
    with gc_off():
        before = live_bytes()
        for _ in range(200):
            step(model, optimizer, X)
        assert live_bytes() == before and gc.collect() < 200


def test_an_escaped_tracer_is_refused():
    log = []
    with pytest.raises(safetrain.TracerEscapeError, match="`log"):
        nnx.jit(lambda model: log.append(model(X)))(Net())
    log.clear()


def test_compiling_ahead_of_time_serves_the_calls():
    model, step = Net(scale=0.123), nnx.jit(forward)
    step.lower(model, X).compile()
    with no_compiles():
        step(model, X), step(model, X)
    other = nnx.jit(lambda model, x: model(x) + 0.321)
    other(model, X)
    with no_compiles():
        other.lower(model, X).compile()(model, X)


def test_clearing_the_cache_ends_the_shortcuts():
    traces, model = [], Net()
    step = nnx.jit(lambda model: (traces.append(1), model(X))[1])
    for i, clear in enumerate([step.clear_cache, safetrain.clear_cache, lambda: None], 1):
        step(model), step(model)
        assert len(traces) == i
        clear()


def test_the_recompile_warning_names_the_users_line():
    variable, step = nnx.Variable(jnp.ones(())), nnx.jit(lambda v, tokens: tokens * v[...] - 7)
    with pytest.warns(safetrain.RecompileWarning, match="test_jit.py.*shape of `tokens` went"):
        for length in range(1, 17):
            step(variable, np.ones(length, "f"))


def test_threads_share_a_function():
    step = nnx.jit(lambda count: count.set_value(count[...] + count.by))
    counts = [nnx.Variable(jnp.zeros(()), by=i) for i in range(4)]
    threads = [threading.Thread(target=lambda c=c: [step(c) for _ in range(50)]) for c in counts]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert [count[...] for count in counts] == [0, 50, 100, 150]


def test_it_can_be_pickled_and_copied():
    model, local = Net(), nnx.jit(lambda model, x: model.linear(x), graph=False)
    assert pickle.loads(pickle.dumps(importable)) is importable
    for each in (cloudpickle.loads(cloudpickle.dumps(local)), copy.deepcopy(local)):
        np.testing.assert_allclose(each(model, X), model.linear(X), rtol=1e-6)
        assert type(each) is type(local)


def test_a_flax_that_has_changed_gets_its_own_jit(monkeypatch, caplog):
    monkeypatch.setattr(internals, "values_and_metadata", lambda each: each[0]._renamed)
    internals.flax_is_as_assumed.cache_clear()
    try:
        step = nnx.jit(forward)
    finally:
        internals.flax_is_as_assumed.cache_clear()
    assert type(step) is type(flax.nnx.jit(forward))
    assert "Upgrade safetrain" in caplog.text
    caplog.clear()
