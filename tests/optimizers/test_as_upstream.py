"""Where one compiled program could not give Optax's result, an update runs as Optax's does."""

import contextlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import safetrain
from tests.probes import assert_same, installed, no_compiles

X = jnp.arange(1.0, 3.0)


@pytest.fixture(params=["import", "flag"])
def agree(request):
    """Checks that `program(optax)` gives the same on our Optax as on upstream's."""

    def check(program, compare=assert_same):
        theirs = program(optax)
        with installed() if request.param == "flag" else contextlib.nullcontext():
            ours = program(optax if request.param == "flag" else safetrain.optax)
        compare(ours, theirs)
        return ours

    return check


def unfreezing(ox):
    mask = {"a": True, "b": False}
    return ox.masked(ox.set_to_zero(), mask), lambda: mask.update(a=False)


def unfreezing_inside_a_chain(ox):
    tx, change = unfreezing(ox)
    return ox.MultiSteps(ox.chain(ox.clip(9.0), tx), 1), change


def starting_to_decay(ox):
    mask = {"a": False, "b": True}
    return ox.adamw(0.1, weight_decay=0.5, mask=mask), lambda: mask.update(a=True)


def relabelling(ox):
    labels = {"a": "slow", "b": "fast"}
    tx = ox.partition({"slow": ox.scale(0.1), "fast": ox.scale(2.0)}, labels)
    return tx, lambda: labels.update(a="fast")


def rescaling(ox):
    rate = np.array(2, "f")
    return ox.scale(rate), lambda: rate.fill(3)


def rescheduling(ox):
    scales = {1: 0.5}
    return ox.sgd(ox.piecewise_constant_schedule(1.0, scales)), lambda: scales.update({1: 0.1})


CHANGES = [
    unfreezing,
    unfreezing_inside_a_chain,
    starting_to_decay,
    relabelling,
    rescaling,
    rescheduling,
]


@pytest.mark.parametrize("build", CHANGES)
def test_an_argument_that_is_changed_in_place_is_read_when_optax_reads_it(agree, build):
    def program(ox):
        (tx, change), tree = build(ox), {"a": X, "b": X}
        before, state = tx.update(tree, tx.init(tree), tree)
        change()
        return before, tx.update(tree, state, tree)[0]

    before, after = agree(program)
    assert not np.allclose(before["a"], after["a"])


def test_a_changed_optimizer_equals_no_other_and_its_pickle_has_the_change():
    (tx, change), (same, _), tree = *map(unfreezing, [safetrain.optax] * 2), {"a": X, "b": X}
    step = jax.jit(lambda tx: tx.update(tree, tx.init(tree))[0]["a"], static_argnums=0)
    assert tx == same
    assert_same(step(same), X * 0)
    change()
    assert tx == tx != same
    assert_same([step(tx), step(pickle.loads(pickle.dumps(tx))), step(same)], [X, X, X * 0])


def test_a_changed_radam_chain_still_compiles_nothing():
    (masked, change), tree = unfreezing(safetrain.optax), {"a": X, "b": X}
    tx = safetrain.optax.chain(masked, safetrain.optax.radam(0.1))
    state = tx.init(tree)
    change()
    for _ in range(2):
        state = tx.update(tree, state)[1]
    with no_compiles():
        for _ in range(3):
            state = tx.update(tree, state)[1]


def identical(ours, theirs):
    assert jax.tree.map(type, ours) == jax.tree.map(type, theirs)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours, theirs)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("momentum", [None, 0.9])
def test_numpy_gradients_give_optaxs_types_and_precision(agree, dtype, momentum):
    def program(ox):
        tx, limits = ox.sgd(1e-3, momentum), np.finfo(dtype)
        grads = {"w": np.array([limits.tiny * 1e6, 1, limits.max / 2], dtype)}
        with np.errstate(over="ignore"):
            return tx.update(grads, tx.init({"w": jnp.ones(3)}))[0]

    agree(program, identical)


def test_leaves_on_different_devices_stay_there(agree):
    def program(ox):
        tx, tree = ox.sgd(0.1, 0.9), [jax.device_put(X, each) for each in jax.devices("cpu")[:2]]
        return tx.update(tree, tx.init(tree))[0]

    assert [x.device for x in agree(program)] == jax.devices("cpu")[:2]


def test_an_uncommitted_leaf_is_not_moved_to_the_others(agree):
    def program(ox):
        tx, tree = ox.sgd(0.1), [jnp.ones(2), jax.device_put(X, jax.devices("cpu")[1])]
        return [(x.device.id, x.committed) for x in tx.update(tree, tx.init(tree))[0]]

    assert agree(program) == [(0, False), (1, True)]


def test_leaves_on_meshes_in_different_orders(agree):
    def program(ox):
        devices = np.array(jax.devices("cpu")[:2])
        meshes = [jax.sharding.Mesh(each, "d") for each in (devices, devices[::-1])]
        tree = [jax.device_put(jnp.ones(4), jax.NamedSharding(m, jax.P("d"))) for m in meshes]
        return ox.sgd(0.1).update(tree, ox.sgd(0.1).init(tree))[0]

    assert_same(agree(program), [np.full(4, -0.1, "f")] * 2)


def test_gradients_that_are_handed_back_keep_their_container(agree):
    def program(ox):
        tx, tree = ox.identity(), {"w": X}
        return [tx.update(tree, tx.init(tree))[0] is tree for _ in range(2)]

    assert agree(program) == [True, True]


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jitted", "un-jitted"])
def test_multi_steps_around_an_optimizer_that_reshards(agree, jit):
    def program(ox):
        gather = ox.stateless(lambda updates, params: jax.sharding.reshard(updates, jax.P()))
        tx = ox.MultiSteps(ox.chain(ox.sgd(0.1), gather), 2)
        with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])):
            grads = jax.device_put(np.ones(4, "f"), jax.P("d"))
            first, state = jit(tx.update)(grads, tx.init(grads))
            return first, jit(tx.update)(grads, state)[0]

    assert_same(agree(program)[1], np.full(4, -0.1, "f"))


@pytest.mark.parametrize("verdict", [jnp.zeros(2, bool), jnp.float32(0)], ids=["shape", "dtype"])
@pytest.mark.parametrize("ox", [optax, safetrain.optax], ids=["optax", "ours"])
def test_multi_steps_refuses_a_verdict_that_is_no_boolean_scalar(ox, verdict):
    tx = ox.MultiSteps(ox.sgd(0.1), 2, should_skip_update_fn=lambda *args: (verdict, ()))
    with pytest.raises(ValueError, match="should_skip_update_fn"):
        tx.update(X, tx.init(X))
