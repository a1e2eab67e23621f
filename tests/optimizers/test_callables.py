"""Users' callables and unusual arguments behave as they do in un-jitted Optax."""

import functools
import math
import random
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax as upstream
import pytest

import safetrain
from safetrain import optax
from safetrain._optimizers import runner
from tests.probes import assert_same, compiles, gc_off, live_bytes, no_compiles

PARAMS = {"b": jnp.array([0.5, -1.0]), "w": jnp.array([[1.0, 2.0], [3.0, 4.0]])}
GRADS = [jax.tree.map(lambda p: jnp.cos(p * i), PARAMS) for i in range(6)]
CONFIG = types.SimpleNamespace(lr=0.0)


def run(tx, **extra):
    state, results = tx.init(PARAMS), []

    def steps(indices):
        nonlocal state
        for i in indices:
            CONFIG.lr = 0.1 / (i + 1)
            updates, state = tx.update(GRADS[i], state, PARAMS, **extra)
            results.append((updates, state))
        return results

    return steps


def homemade(ox):
    def update(updates, state, params=None):
        return jax.tree.map(lambda u: u * float(abs(u).max()) * CONFIG.lr, updates), state + 1

    return ox.GradientTransformation(lambda params: 0, update)


matrices = lambda tree: jax.tree.map(lambda p: p.ndim > 1, tree)
power = lambda n: 0.99**n
CASES = {
    "if": lambda ox: ox.adam(lambda n: 0.1 if n < 3 else 0.01),
    "list": lambda ox: ox.sgd(lambda n: [0.1, 0.2, 0.3][n % 3] * math.cos(n)),
    "config": lambda ox: ox.adam(lambda n: CONFIG.lr),
    "host rng": lambda ox: ox.sgd(lambda n, rng=random.Random(0): rng.random()),  # noqa: B008
    "power": lambda ox: ox.chain(ox.clip(0.5), ox.adam(power)),
    "joined": lambda ox: ox.sgd(ox.join_schedules([power, lambda n: CONFIG.lr], [2])),
    "mask": lambda ox: ox.adamw(power, weight_decay=lambda n: CONFIG.lr, mask=matrices),
    "value mask": lambda ox: ox.chain(
        ox.scale_by_schedule(lambda n, rng=random.Random(0): rng.random()),  # noqa: B008
        ox.masked(ox.scale(2.0), lambda t: jax.tree.map(lambda u: u.sum() > 0, t)),
    ),
    "labels": lambda ox: ox.partition(
        {0: ox.adam(power), 1: ox.sgd(0.1)}, lambda t: {"b": 0, "w": 1}
    ),
    "power if finite": lambda ox: ox.apply_if_finite(ox.adam(power), 2),
    "math if finite": lambda ox: ox.apply_if_finite(ox.sgd(lambda n: math.cos(n)), 2),
    "accumulated": lambda ox: ox.MultiSteps(
        ox.adamw(lambda n: CONFIG.lr * 0.9**n, mask=matrices), 2
    ),
    "accumulated in a chain": lambda ox: ox.chain(ox.clip(0.5), ox.MultiSteps(ox.adam(0.1), 2)),
    "homemade": lambda ox: ox.chain(ox.scale_by_adam(), homemade(ox), ox.scale(-1.0)),
    "upstream's inside": lambda ox: ox.chain(upstream.apply_if_finite(upstream.sgd(0.1), 1)),
    "replaced": lambda ox: ox.chain(ox.trace(0.9)._replace(init=lambda p: ox.TraceState(p))),
    "own factory": lambda ox: ox.inject_hyperparams(
        lambda lr, limit=0.5: ox.chain(ox.clip(limit), ox.sgd(lr * CONFIG.lr))
    )(power),
    "injected adafactor": lambda ox: ox.inject_hyperparams(ox.adafactor)(0.1),
    "stateful schedule": lambda ox: ox.inject_hyperparams(ox.sgd)(ox.WrappedSchedule(power)),
    "pytree schedule": lambda ox: ox.sgd(jax.tree_util.Partial(lambda s, n: s * CONFIG.lr, 2.0)),
    "partial": lambda ox: ox.MultiSteps(
        ox.sgd(0.1),
        2,
        should_skip_update_fn=functools.partial(ox.skip_large_updates, max_squared_norm=3.0),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_same_as_unjitted_optax_without_recompiling(name):
    CONFIG.lr = 1.0
    steps = run(CASES[name](optax))
    steps(range(3))
    with no_compiles():
        ours = steps(range(3, 6))
    CONFIG.lr = 1.0
    assert_same(ours, run(CASES[name](upstream))(range(6)), rtol=1e-4)


def test_a_callable_on_every_leaf_of_a_large_tree():
    tree, calls = [jnp.ones(2)] * 20, []
    tx = optax.stateless_with_tree_map(lambda u, p: calls.append(1) or u * len(calls))
    for step in range(2):
        updates, _ = tx.update(tree, tx.init(tree))
        assert [int(u[0]) for u in updates] == [20 * step + n + 1 for n in range(20)]


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.tree_util.Partial])
def test_a_line_search_follows_its_batch_and_keeps_none(activation, wrap):
    def step(tx, state, x):
        loss = lambda p: ((activation(x @ p["w"]) + p["b"]) ** 2).sum()
        value, grad = jax.value_and_grad(loss)(PARAMS)
        return tx.update(grad, state, PARAMS, value=value, grad=grad, value_fn=wrap(loss))

    make = lambda ox: ox.chain(ox.sgd(1.0), ox.scale_by_backtracking_linesearch(9, store_grad=True))
    tx = make(optax)
    state = step(tx, tx.init(PARAMS), GRADS[1]["w"] + 0)[1]
    with gc_off(), no_compiles():
        before = live_bytes()
        step(tx, state, GRADS[2]["w"] + 0)
        assert live_bytes() == before
        ours = step(tx, state, GRADS[3]["w"])
    assert_same(ours, step(make(upstream), state, GRADS[3]["w"]), rtol=1e-4)


def test_value_functions_that_differ_only_in_their_derivative():
    tx = optax.scale_by_backtracking_linesearch(0, store_grad=True)
    for slope in (3.0, 5.0):
        f = jax.custom_jvp(lambda x: x.sum())
        f.defjvp(lambda p, t: (p[0].sum(), t[0].sum() * slope))
        x = jnp.ones(2)
        _, state = tx.update(-x, tx.init(x), x, value=f(x), grad=x, value_fn=lambda x: f(x))
        assert state.grad.tolist() == [slope] * 2


def test_extra_arguments_and_state_arrive_unchanged():
    seen = []

    def update(updates, state, params=None, **extra):
        seen.append((state, extra))
        return updates, state + "!"

    tx = optax.chain(optax.adam(0.1), optax.GradientTransformationExtraArgs(lambda p: "", update))
    state = tx.init(PARAMS)
    extras = [{"mode": "a", "flag": True, "n": 3, "fn": len}, {"config": CONFIG}, {"big": 2**70}]
    for extra in extras:
        state = tx.update(GRADS[0], state, **extra)[1]
    assert seen == [("", extras[0]), ("!", extras[1]), ("!!", extras[2])]
    assert type(seen[0][1]["n"]) is int


def test_an_unfiltered_equinox_model_as_params():
    model = eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0))
    grads = eqx.filter(model, eqx.is_array)
    ours, theirs = (
        ox.adamw(0.1).update(grads, ox.adamw(0.1).init(grads), model) for ox in (optax, upstream)
    )
    assert_same(ours, theirs, rtol=1e-4)


def test_errors_are_upstreams():
    with pytest.raises(ValueError, match="not passing `params`"):
        optax.adamw(0.1).update(PARAMS, optax.adamw(0.1).init(PARAMS))
    with pytest.raises(ZeroDivisionError):
        run(optax.sgd(lambda n: 1 / int(n)))([0])


def test_a_fault_of_ours_is_logged_once_and_the_update_still_runs(monkeypatch, caplog):
    monkeypatch.setattr(runner, "_output", lambda *args: 1 / 0)
    make = lambda ox: ox.trace(0.123)
    assert_same(run(make(optax))(range(2)), run(make(upstream))(range(2)))
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()


def test_a_rebuilt_optimizer_with_a_new_learning_rate_compiles_nothing():
    state = optax.adamw(1.0).init(PARAMS)
    step = lambda ox, lr: ox.adamw(lr, weight_decay=lr).update(GRADS[1], state, PARAMS)
    step(optax, 0.5)
    with no_compiles():
        ours = step(optax, 0.3)
    assert_same(ours, step(upstream, 0.3), rtol=1e-4)


def test_unjitted_gradients_through_an_optimizer():
    def total(ox, lr):
        results = run(ox.apply_if_finite(ox.sgd(lambda n: lr * 0.9**n, momentum=0.5), 1))(range(2))
        return results[-1][0]["w"].sum()

    grad = jax.grad(total, 1)
    grad(optax, 0.1)
    with no_compiles():
        ours = grad(optax, 0.2)
    assert_same(ours, grad(upstream, 0.2))


def test_utilities_keep_python_and_numpy_results():
    assert optax.incremental_update(np.array([1 + 1e-12]), np.ones(1), 0.5)[0] > 1
    assert optax.constant_schedule(0.1)(jnp.int32(3)) == 0.1
    optax.periodic_update(PARAMS, GRADS[0], 1, 2)
    with no_compiles():
        results = [optax.periodic_update(PARAMS, GRADS[0], step, 2) for step in (2, 3)]
    assert_same(results, [PARAMS, GRADS[0]])


def test_compile_once():
    make = lambda lr: safetrain.compile_once(
        upstream.apply_if_finite(upstream.radam(lr, b2=0.9), 1)
    )
    run(make(0.1))(range(1))
    with no_compiles():
        ours = run(make(0.1))(range(6))
    assert_same(ours, run(optax.apply_if_finite(optax.radam(0.1, b2=0.9), 1))(range(6)), rtol=1e-3)
    assert make(0.1) != make(0.1)
    assert_same(run(make(0.2))([0])[0][0], jax.tree.map(lambda g: -0.2 * g, GRADS[0]))
    with pytest.raises(TypeError, match="call it first"):
        safetrain.compile_once(upstream.adam)


def test_compile_once_twice_in_a_chain_whose_state_has_a_constant():
    once = safetrain.compile_once(upstream.scale(2.0))
    labelled = upstream.GradientTransformation(lambda p: "old", lambda u, s, p=None: (u, "new"))
    tx = optax.chain(once, once, safetrain.compile_once(labelled))
    updates, state = tx.update(GRADS[0], tx.init(PARAMS))
    assert state[-1] == "new"
    assert_same(updates, jax.tree.map(lambda g: 4 * g, GRADS[0]))


def test_compile_once_frees_what_the_transformation_captured():
    def use():
        rate = jnp.full(2, 0.5)
        tx = optax.chain(safetrain.compile_once(upstream.stateless(lambda u, p: u * rate)))
        assert tx.update(rate, tx.init(rate))[0].tolist() == [0.25] * 2

    use()
    with gc_off():
        before = live_bytes()
        use()
        assert live_bytes() == before


@pytest.mark.full
@pytest.mark.parametrize(
    "make",
    [
        lambda ox: ox.adam(0.1),
        lambda ox: ox.MultiSteps(ox.adam(0.1), 2),
        lambda ox: ox.adamw(
            lambda count: 0.9 ** int(count), mask=lambda _: {"b": False, "w": True}
        ),
    ],
    ids=["plain", "with a branch", "with callables"],
)
def test_beyond_the_limit_on_arrays_an_update_needs_no_program_and_does_not_leak(make, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_ARRAYS", 3)
    monkeypatch.setattr(runner, "optax_call", None)  # What a program would be traced from.
    ours, theirs = make(optax), make(upstream)
    state, expected = ours.init(PARAMS), theirs.init(PARAMS)
    for i, grads in enumerate(GRADS * 2):
        with compiles() as names:
            updates, state = ours.update(grads, state, PARAMS)
        assert i < 6 or not names
        wanted, expected = theirs.update(grads, expected, PARAMS)
        assert_same((updates, state), (wanted, expected))


@pytest.mark.parametrize("wrap", [lambda ox, tx: tx, lambda ox, tx: ox.MultiSteps(tx, 1)])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda ox, n: ox.polynomial_schedule(0.1, 0.0, 0.9, n),
        lambda ox, n: ox.exponential_decay(0.1, n, 0.5, staircase=True),
    ],
)
def test_a_schedule_ends_and_steps_where_unjitted_optaxs_does(schedule, wrap):
    """Under `jax.jit` the first gives NaN at step 10, and the second drops one step late."""

    def at_step(ox, n):
        tx = wrap(ox, ox.sgd(schedule(ox, n)))
        is_count = lambda path: "count" in jax.tree_util.keystr(path)
        state = jax.tree.map_with_path(lambda path, x: x + n * is_count(path), tx.init(PARAMS))
        return tx.update(GRADS[0], state)[0]

    for n in (10, 41, 47, 1000):
        assert_same(at_step(optax, n), at_step(upstream, n))


def test_one_optimizer_on_trees_that_alternate():
    """An update remembers its last tree, which must not stand for another, or for numbers."""
    one, two = jnp.ones(2), jnp.full(2, 2.0)
    trees = [{"a": one}, {"b": two}, {"b": 3.0}, {"b": two}, [one, two], {"a": np.ones(2, "f4")}]
    ours, theirs = (ox.sgd(0.5, momentum=0.9) for ox in (optax, upstream))
    for grads in trees * 2:
        state = theirs.init(jax.tree.map(jnp.asarray, grads))
        assert_same(ours.update(grads, state, grads), theirs.update(grads, state, grads))
