"""One budget bounds all compiled programs, those of living functions too."""

import contextlib
import gc

import jax
import numpy as np
import pytest

import safetrain
from safetrain._compile import function_state
from tests.probes import assert_same, compiles, installed, live_programs, no_compiles

pytestmark = [
    pytest.mark.usefixtures("empty_cache"),
    pytest.mark.filterwarnings("ignore::safetrain.RecompileWarning"),
]


def serve(f, lengths):
    """The number of compiles that calling `f` on each length takes."""
    with compiles() as names:
        for n in lengths:
            assert float(f(np.ones(n, "f"))) == 2 * n
    return len(names)


def doubled_sum(x):
    return 2 * x.sum()


def by_static_argument():
    f = safetrain.jit(lambda x, n: 2 * jax.numpy.full(n, x).sum(), static_argnums=1)
    return lambda x: f(x[0], len(x))


def unshared():
    inner = jax.custom_batching.custom_vmap(doubled_sum)
    inner.def_vmap(lambda size, batched, x: (2 * x.sum(1), True))
    return safetrain.jit(lambda x: inner(x))


SERVICES = {
    "jit": lambda: safetrain.jit(doubled_sum),
    "a static argument": by_static_argument,
    "an unshared program": unshared,
    "the flag": lambda: jax.jit(lambda x: doubled_sum(x)),
    "a planted leak": lambda: jax.jit(lambda x: doubled_sum(x)),
}


@pytest.mark.parametrize("kind", SERVICES)
def test_a_living_functions_programs_count(kind):
    safetrain.configure_cache(max_programs=4)
    with installed() if kind == "the flag" else contextlib.nullcontext():
        f = SERVICES[kind]()
        gc.collect()
        before = live_programs()
        assert serve(f, range(2, 14)) == 12
        gc.collect()
        assert live_programs() - before == (12 if kind == "a planted leak" else 4)
        serve(f, [2])  # A length whose program was freed still works.


def test_programs_that_were_used_once_go_first():
    safetrain.configure_cache(max_programs=4)
    f = safetrain.jit(doubled_sum)
    assert serve(f, [2, 3, 2, 3]) == 2
    assert serve(f, range(10, 20)) == 10
    assert serve(f, [2, 3]) == 0
    assert (safetrain.cache_info().size, safetrain.cache_info().limit) == (4, 4)


def test_a_rotation_that_exceeds_the_budget_keeps_part_of_itself():
    safetrain.configure_cache(max_programs=8)
    f = safetrain.jit(doubled_sum)
    counts = [serve(f, range(2, 12)) for _ in range(4)]
    assert counts[0] == 10 and max(counts[1:]) <= 4


@pytest.mark.parametrize("kind", ["shared", "compiled ahead of time", "with a Ref"])
def test_a_function_whose_program_was_freed_computes_what_it_did_before(kind):
    safetrain.configure_cache(max_programs=1)
    config, weight, calls = {"scale": 4}, jax.numpy.full(1, 0.5), jax.new_ref(0)

    @safetrain.jit
    def f(x):
        if kind == "with a Ref":
            calls[...] += 1
        return config["scale"] * (weight * x).sum()

    if kind == "compiled ahead of time":
        f.lower(np.ones(2, "f")).compile()
    serve(f, [2])
    config["scale"] = 5  # `jax.jit` would not trace again, and so would see neither change.
    weight.delete()
    serve(safetrain.jit(doubled_sum), [3, 4])
    assert serve(f, [2, 2]) == 1
    assert calls[...] == 3 * (kind == "with a Ref")


@pytest.mark.parametrize("writer", [lambda f: f, jax.jit], ids=["itself", "an inner jit"])
def test_a_function_that_donates_and_writes_to_a_ref_is_differentiable_under_a_full_budget(writer):
    safetrain.configure_cache(max_programs=1)

    def gradient_and_total(jit):
        x, total = jax.numpy.ones(3), jax.new_ref(jax.numpy.zeros(3))

        @writer
        def add(value):
            total[...] += jax.lax.stop_gradient(value)

        def step(x, state):
            add(0.3 * x + sum(state))
            return (x * total[...]).sum(), state

        step = jit(step, donate_argnums=1)
        step(x, [x + 1, x + 2])
        serve(safetrain.jit(doubled_sum), [3, 4])
        return jax.grad(lambda x: step(x, [x + 1, x + 2])[0])(x), total[...]

    assert_same(gradient_and_total(safetrain.jit), gradient_and_total(jax.jit))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["jit", "a static argument"])
def test_by_default_400_shapes_that_recur_compile_once_each(kind):
    f = SERVICES[kind]()
    assert serve(f, range(2, 402)) == 400
    with no_compiles():
        serve(f, [*range(2, 402)] * 2)


@pytest.mark.parametrize("static", [(), (1,)], ids=["shapes", "a static argument"])
def test_a_function_bounds_its_own_traces_and_no_other_functions(static, monkeypatch):
    monkeypatch.setattr(function_state, "_SPARE_TRACES", 3)
    safetrain.configure_cache(max_programs=2)
    quiet = safetrain.jit(lambda x: x.sum() + x.sum())
    busy = safetrain.jit(lambda x, n: doubled_sum(x), static_argnums=static)
    serve(quiet, [2])
    serve(lambda x: busy(x, len(x)), [2, 2, *range(3, 12)])
    assert (quiet._cache_size(), busy._cache_size()) == (1, 2 + 3)
    assert serve(lambda x: busy(x, len(x)), [2]) == 0
