"""Programs that work without the flag work with it, and so do JAX's own aids."""

import contextlib
import dataclasses
import gc
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import safetrain
from tests.optional_nnx import needs_nnx, nnx
from tests.probes import installed, live_programs, python

BOTH_WAYS = pytest.mark.parametrize(
    "side", [installed, contextlib.nullcontext], ids=["flag", "upstream"]
)


@BOTH_WAYS
@pytest.mark.parametrize(
    ("library", "depth"), [("jax", 100), pytest.param("nnx", 70, marks=needs_nnx)]
)
def test_jitted_calls_nest_deeply(side, library, depth):
    limit = sys.getrecursionlimit()
    with side():
        jit, f = {"jax": jax, "nnx": nnx}[library].jit, lambda x: x
        for _ in range(depth):
            f = jit(lambda x, inner=f: inner(x) + 1)
        assert f(0) == depth
    assert sys.getrecursionlimit() == limit


def test_a_shallow_trace_sees_the_programs_own_recursion_limit():
    assert safetrain.jit(sys.getrecursionlimit)() == sys.getrecursionlimit()


SLOTS = """
import dataclasses, jax, safetrain
from tests.optional_nnx import HAS_NNX, nnx
@dataclasses.dataclass(slots=True, frozen=True)
class Shift:
    by: float
    def __call__(self, x):
        return x + self.by
try:
    print(jax.jit(Shift(1.0))(3.0))
except TypeError as error:
    print(error)
shift = Shift(2.0)
jits = [safetrain.jit, nnx.jit if HAS_NNX else safetrain.jit]
print([jit(shift)(3.0).item() for jit in jits * 2])
"""


@pytest.mark.full
def test_a_callable_with_slots_does_not_crash_the_interpreter():
    flagged = python("-m", "safetrain", "-c", SLOTS).stdout
    assert flagged == python("-c", SLOTS).stdout and "[5.0, 5.0, 5.0, 5.0]" in flagged


@BOTH_WAYS
def test_each_new_function_is_warned_of_a_donation_that_cannot_be_used(side):
    def warnings_of(fn):
        with warnings.catch_warnings(record=True, action="always") as caught:
            jitted = jax.jit(fn, donate_argnums=0)
            for _ in range(2):
                jitted(jnp.ones(4))
        return [str(each.message).partition(":")[0] for each in caught]

    with side():
        for k in (1.5, 1.5, 2.5, 3.5):
            assert warnings_of(lambda x: x.sum() * k) == ["Some donated buffers were not usable"]
            assert warnings_of(lambda x: x.reshape(2, 2) * k) == []
            assert warnings_of(lambda x: jnp.ones(3) * k) == []


def test_a_cache_miss_is_explained_by_its_true_cause(caplog):
    def explanations(call, *args):
        caplog.clear()
        with jax.explain_cache_misses(True):
            call(*args)
        return [r.getMessage() for r in caplog.records if "TRACING CACHE MISS" in r.getMessage()]

    def head(x, count):
        return x[:count]

    with installed():
        f = jax.jit(head, static_argnums=1)
        (first,) = explanations(f, np.ones(3, "f"), 1)
        (shape,) = explanations(f, np.ones(4, "f"), 1)
        (static,) = explanations(f, np.ones(4, "f"), 2)
        (lowered,) = explanations(f.lower, np.ones(4, "i"), 2)
        assert explanations(f, np.ones(3, "f"), 1) == []
        inner = explanations(lambda: jax.jit(lambda x: jax.jit(lambda y: y)(x))(1.0))
    assert "never seen function" in first and __file__ in shape
    assert "`x` went from float32[3] to float32[4]" in shape and "never seen" not in shape
    assert "`count` went from 1 to 2" in static and "float32 to int32" in lowered
    assert len(inner) == 2 and all("never seen function" in each for each in inner)


@dataclasses.dataclass(eq=False)
class Width:
    value: int


@BOTH_WAYS
def test_clear_cache_frees_a_functions_programs(side):
    x = jnp.ones(9)
    with side():
        safetrain.clear_cache()
        gc.collect()
        before = live_programs()
        f = jax.jit(lambda x, width: jnp.sinh(x[: width.value]), static_argnums=1)
        for value in (3, 3, 4):  # Each static argument is dropped at once.
            f(x, Width(value))
        assert live_programs() >= before + 2
        f.clear_cache()
        assert live_programs() == before
