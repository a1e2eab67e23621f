"""Un-jitted NNX compiles once, and leaves no arrays for the collector."""

import gc
import weakref

import flax.nnx
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from safetrain import nnx
from tests.probes import compiles, gc_off, live_bytes, no_compiles

X = np.ones((2, 3, 4), "f")
AXES = {"in_axes": (None, nnx.Carry), "out_axes": nnx.Carry, "length": 2}


def layer(lib):
    return nnx.Linear(4, 4, rngs=nnx.Rngs(0))


def rnn(lib):
    return lib.RNN(nnx.SimpleCell(4, 4, rngs=nnx.Rngs(0)))


def twice(lib, model):
    @lib.scan(**AXES)
    def loop(model, x):
        return nnx.relu(model(x))

    return loop(model, X)


def apply(pair):
    return pair[0], pair[0](pair[1])


LOOPS = {
    "RNN": (rnn, lambda lib, m: m(X)),
    "scan": (layer, twice),
    "compat.scan": (layer, lambda lib, m: twice(lib.compat, m)),
    "vmap": (layer, lambda lib, m: lib.vmap(lambda m, _: twice(lib, m), in_axes=(None, 0))(m, X)),
    "remat": (rnn, lambda lib, m: lib.remat(lambda m: m(X))(m)),
    "cond": (layer, lambda lib, m: lib.cond(True, lambda m: m(X), lambda m: -m(X), m)),
    "switch": (layer, lambda lib, m: lib.switch(1, [lambda m: m(X), lambda m: -m(X)], m)),
    "fori_loop": (layer, lambda lib, m: lib.fori_loop(0, 2, lambda i, p: apply(p), (m, X))[1]),
    "while_loop": (layer, lambda lib, m: lib.while_loop(lambda p: False, apply, (m, X))[1]),
}


@pytest.mark.parametrize(
    ("name", "gradient"),
    [
        *((name, None) for name in LOOPS),
        ("RNN", "grad"),
        ("scan", "value_and_grad"),
        ("cond", "grad"),
    ],
)
def test_control_flow_compiles_once(name, gradient):
    def run(lib):
        make, loop = LOOPS[name]
        call = lambda model: loop(lib, model).sum()
        return (getattr(lib, gradient)(call) if gradient else call)(make(lib))

    run(nnx)
    with no_compiles():
        run(nnx)
    with compiles() as planted:
        run(flax.nnx)
    assert planted


def gradient(lib, model, optimizer):
    lib.grad(lambda model: model(X).sum())(model)
    model.kernel[...] += 1


def update(lib, model, optimizer):
    optimizer.update(model, nnx.map_state(lambda _, v: v.copy(v[...] + 1), nnx.state(model)))


def clone(lib, model, optimizer):
    lib.clone(nnx.Linear(4, 64, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("call", [gradient, update, clone])
def test_no_arrays_wait_for_the_collector(call):
    for lib, leaves_arrays in [(flax.nnx, True), (nnx, False)]:
        model = layer(lib)
        optimizer = lib.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        call(lib, model, optimizer)
        with gc_off():
            before = live_bytes()
            call(lib, model, optimizer)
            assert (live_bytes() > before) == leaves_arrays


@pytest.mark.parametrize("call", [gradient, update, clone])
def test_nothing_is_collected_while_the_collector_is_off(call):
    model, collections = layer(nnx), []
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    with gc_off():
        gc.callbacks.append(lambda phase, info: collections.append(phase))
        try:
            call(nnx, model, optimizer)
            assert collections == []
            gc.collect()
            assert collections == ["start", "stop"]
        finally:
            gc.callbacks.pop()


def test_nor_after_a_collection_in_the_middle_of_flaxs_cycle():
    class Collecting(nnx.Module):
        def __init__(self):
            self.variables = nnx.List(nnx.Param(jnp.zeros(1) + i) for i in range(20))

    model, thresholds = Collecting(), gc.get_threshold()
    array = weakref.ref(model.variables[0].get_raw_value())
    gc.set_threshold(5, 1, 1 << 30)
    try:
        nnx.clone(model)
    finally:
        gc.set_threshold(*thresholds)
    del model
    assert array() is None


def test_our_collections_are_young_and_do_not_starve_pythons_own():
    model, generations = layer(nnx), []
    note = lambda phase, info: phase == "start" and generations.append(info["generation"])
    gc.collect()
    gc.callbacks.append(note)
    try:
        for _ in range(30):
            nnx.clone(model)
    finally:
        gc.callbacks.remove(note)
    assert (generations.count(2), generations.count(1)) == (0, 30)
    assert 0 in generations  # Python's own, at which it considers a full one.
