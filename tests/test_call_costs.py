"""What a call does, in counts: our Python frames, full collections and objects visited."""

import collections
import dataclasses
import gc
import sys
import threading
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import safetrain
from safetrain._guard import census, holders
from safetrain._whose import PACKAGE
from tests.optional_nnx import nnx
from tests.probes import gc_not_due, installed, live_bytes, python

X = np.ones(3, "f")


@dataclasses.dataclass(frozen=True)
class Config:
    scale: object

    def apply(self, x):
        return jnp.cos(x)


def our_frames(call):
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def test_a_repeated_call_under_the_flag_runs_one_frame_of_ours():
    safetrain.clear_cache()
    with installed():
        plain, method = jax.jit(jnp.sin), jax.jit(Config(1).apply)
        by_position = jax.jit(lambda x, n: x[:n], static_argnums=1)
        by_name = jax.jit(lambda x, mode: -x if mode == "a" else x, static_argnames="mode")
        for call in (
            lambda: plain(X),
            lambda: method(X),
            lambda: by_position(X, 2),
            lambda: by_name(X, mode="a"),
        ):
            assert len(our_frames(call)) > 10
            assert our_frames(call) == ["call"]


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: ((v,), None), Config])
def test_equal_static_values_of_other_types_or_hashes_keep_their_own_traces(wrap):
    values = 1, 1.0, True, -1, -2  # The last two have one hash.
    traced = []

    def fn(x, static):
        traced.append(repr(static))
        return x * len(traced)

    jitted = safetrain.jit(fn, static_argnums=1)
    for _ in range(2):
        assert [jitted(X, wrap(v))[0] for v in values] == [1, 2, 3, 4, 5]
    assert traced == [repr(wrap(v)) for v in values]


def test_a_nested_namedtuple_is_not_taken_for_the_tuple_that_it_equals():
    size = collections.namedtuple("Size", "width height")
    jitted = safetrain.jit(lambda config: getattr(config.scale, "height", 0), static_argnums=0)
    assert [jitted(Config(scale)) for scale in ((2, 3), size(2, 3))] == [0, 3]


def test_looking_for_tracers_runs_no_code_of_an_unrelated_class():
    class Unhashable(type):
        def __eq__(cls, other):
            return cls is other

    with gc_not_due():
        bystander = Unhashable("Bystander", (), {})()
        assert any(each is bystander for each in gc.get_objects(0))
        np.testing.assert_array_equal(safetrain.jit(lambda x: jax.nn.relu(x))(X), X)


@dataclasses.dataclass
class Schedule:
    factor: int
    steps: int = dataclasses.field(init=False)

    def __hash__(self):
        return self.factor


def test_a_static_dataclass_may_have_a_field_that_is_not_set_yet():
    def fn(x, schedule):
        return x * schedule.factor

    schedules = Schedule(2), Schedule(3)
    with installed():
        for jit in (jax.jit, safetrain.jit):
            jitted = jit(fn, static_argnums=1)
            assert [jitted(X, each)[0] for each in 2 * schedules] == [2, 3, 2, 3]


def test_looking_for_tracers_does_not_break_a_tuple_that_another_thread_is_filling():
    done, errors = threading.Event(), []

    def load():
        while not done.is_set():
            try:
                tuple(str(i) for i in range(123))
            except SystemError as error:
                errors.append(error)

    def errors_beside(look):
        errors.clear()
        done.clear()
        thread, interval = threading.Thread(target=load), sys.getswitchinterval()
        sys.setswitchinterval(1e-5)
        thread.start()
        try:
            for _ in range(2000):
                look()
        finally:
            done.set()
            thread.join()
            sys.setswitchinterval(interval)
        return len(errors)

    gc.collect()
    assert errors_beside(lambda: [sum(range(50)) for _ in gc.get_objects(0)[-200:]])
    assert not errors_beside(census.living_tracers)


def test_an_audit_hook_never_runs_while_we_hold_the_collectors_list():
    """Python code would let another thread run. A hook cannot be removed, hence the process."""
    code = """
import gc, sys
from safetrain._heap import tracked_objects
gc.disable()
young, counts = [], set()
sys.addaudithook(lambda event, args: counts.add(sys.getrefcount(young)))
sys.audit("before")
tracked_objects({set}, (0, 1))
print(len(counts))
listed = gc.get_objects(0)
sys.audit("planted")
print(len(counts))
"""
    assert python("-c", code).stdout.split() == ["1", "2"]


class Shifted(eqx.Module):
    shift: object = eqx.field(static=True)


@pytest.mark.parametrize("kind", ["jit", "nnx.jit"])
def test_a_models_dataclass_may_have_a_field_that_is_not_set_yet(kind):
    class Module(nnx.Module if kind == "nnx.jit" else object):
        def __init__(self, shift):
            self.shift = shift

    jit, build = (safetrain.jit, Shifted) if kind == "jit" else (safetrain.nnx.jit, Module)
    forward, model = jit(lambda model, x: x + model.shift.factor), build(Schedule(2))
    assert [forward(model, X)[0] for _ in range(3)] == [3, 3, 3]


def full_collections():
    return gc.get_stats()[2]["collections"]


@pytest.mark.parametrize("kind", ["jit", "nnx.jit"])
@pytest.mark.parametrize("blocks", [1 << 17, 1 << 19])
def test_a_larger_heap_is_collected_less_often_and_garbage_stays_bounded(kind, blocks, monkeypatch):
    class Module(nnx.Module if kind == "nnx.jit" else object):
        def __init__(self, shift):
            self.shift = shift

    jit, model = (safetrain.jit, Shifted) if kind == "jit" else (safetrain.nnx.jit, Module)
    forward = jit(lambda model, x: model.shift(x))

    def call(i):
        table = jnp.full(1 << 16, i, "f")
        assert forward(model(lambda x: x + table.mean()), X)[0] == i + 1
        forward(model(jnp.sin), X)  # The latest model is not the one that was dropped.

    call(0)
    monkeypatch.setattr(sys, "getallocatedblocks", lambda: blocks)
    with gc_not_due():
        before, start, most = full_collections(), live_bytes(), 0
        for i in range(1, 41):
            call(i)
            most = max(most, live_bytes() - start)
        assert full_collections() - before == pytest.approx((40 << 18) / (16 * blocks), abs=1)
        assert 8 * blocks < most <= 2 * 16 * blocks  # Before jax 0.12, a table is held twice.


def test_a_tracer_that_has_grown_old_is_found_without_a_walk_over_the_heap(monkeypatch):
    kept, young_objects = [], gc.get_objects
    monkeypatch.delattr(gc, "get_referrers")
    monkeypatch.setattr(gc, "get_objects", lambda generation: young_objects(generation))

    def fn(x, keeps):
        kept.extend([x * 2] * keeps)
        gc.collect()
        return jax.nn.relu(x)  # Its derivative rule keeps the trace alive.

    safetrain.jit(fn, static_argnums=1)(X, False)
    with pytest.raises(safetrain.TracerEscapeError, match="kept"):
        safetrain.jit(fn, static_argnums=1)(X, True)
    kept.clear()


@pytest.mark.parametrize("under_flag", [False, True])
def test_a_memo_whose_weak_key_is_garbage_is_no_escape_in_a_large_heap(under_flag, monkeypatch):
    memo, kept = weakref.WeakKeyDictionary(), []

    class Layer:
        def __init__(self):
            self.cycle = self

    def fn(x, keeps):
        layer = Layer()
        memo[layer] = x * 2
        kept.extend([layer] * keeps)
        gc.collect()  # Now only a full collection frees the layer.
        return memo[layer]

    monkeypatch.setattr(sys, "getallocatedblocks", lambda: 1 << 30)
    with installed(strict=True):
        jitted = (jax.jit if under_flag else safetrain.jit)(fn, static_argnums=1)
        np.testing.assert_array_equal(jitted(X, False), 2 * X)
        with pytest.raises(safetrain.TracerEscapeError, match="memo"):
            jitted(X, True)
    kept.clear()
    gc.collect()


def test_the_search_for_a_tracer_passes_over_the_middle_of_the_users_data(monkeypatch):
    data, visited, referents = [[i] for i in range(50_000)], [], holders._referents
    items = set(map(id, data))

    def counting(holder, ends):
        visited.extend([None] * (id(holder) in items))
        return referents(holder, ends)

    def fn(x):
        slope = x * len(data)
        scale = jax.custom_jvp(lambda y: y * 2)
        scale.defjvp(lambda primals, tangents: (primals[0] * 2, tangents[0] * slope))
        return scale(x)

    monkeypatch.setattr(holders, "_referents", counting)
    np.testing.assert_array_equal(safetrain.jit(fn)(X), 2 * X)
    assert len(visited) == 2000
