import functools
import gc
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest

import safetrain
from tests.probes import installed

LIBRARY = """
import jax
latest = []

class Lazy:
    def doubled(self, x):
        self.kept = 2 * x
        return self.kept

def remember(x):
    latest[:] = [x + 1]
    return x

def wrap(fn):
    return jax.jit(lambda x: fn(x))
"""
kept = []


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    module.__file__ = "/somewhere/site-packages/library.py"
    monkeypatch.setitem(sys.modules, "library", module)
    exec(LIBRARY, vars(module))
    yield module
    kept.clear()


def test_the_users_is_a_warning_and_the_program_goes_on(library):
    with installed(), pytest.warns(safetrain.TracerEscapeWarning, match=r"`kept\[0\]`") as caught:
        assert jax.jit(lambda x: kept.append(x * 2) or x)(1.0) == 1
    assert [each.filename for each in caught] == [__file__]
    with installed(), pytest.raises(jax.errors.UnexpectedTracerError, match="unexpected tracer"):
        jax.jit(lambda x: x + kept[0])(1.0)


@pytest.mark.parametrize(
    "store",
    [lambda x: x, lambda x: optax.TraceState(x), lambda x: types.SimpleNamespace(value=x)],
    ids=["itself", "in a library's pytree", "in a record"],
)
def test_strict_rejects_it_even_under_a_librarys_jit(library, store):
    with installed(strict=True):
        f = library.wrap(lambda x: kept.append(store(library.remember(x) * 2)))
        for _ in range(2):
            with pytest.raises(safetrain.TracerEscapeError, match=r"`kept\[0\]"):
                f(1.0)


def test_it_is_found_at_the_end_of_a_dataset_that_is_not_searched(library):
    kept.extend([n] for n in range(150_000))
    with installed(), pytest.warns(safetrain.TracerEscapeWarning, match=r"kept\[150000\]"):
        jax.jit(lambda x: kept.append([[x]]))(1.0)


def test_a_users_memo_and_object_count():
    class Model:
        def __call__(self, x):
            self.last = x

    table = functools.cache(lambda: jnp.arange(3) + 1)
    with installed(strict=True):
        for fn, holder in [(Model(), "last"), (lambda x: x + table(), "memo")]:
            with pytest.raises(safetrain.TracerEscapeError, match=holder):
                jax.jit(fn)(1.0)


@pytest.mark.parametrize("strict", [False, True])
def test_a_librarys_own_is_left_alone(library, strict):
    kept.append(lazy := library.Lazy())
    with installed(strict=strict), warnings.catch_warnings(action="error"):
        assert jax.jit(lambda x: lazy.doubled(library.remember(x)))(1.0) == 2
    assert all(isinstance(x, jax.core.Tracer) for x in (lazy.kept, library.latest[0]))


ROUTES = {
    "scan": lambda cell: jax.lax.scan(lambda h, x: (cell(h + x), None), 0.0, jnp.ones(3)),
    "grad of scan": lambda cell: jax.grad(lambda x: jax.lax.map(cell, x).sum())(jnp.ones(3)),
    "grad in while": lambda cell: jax.lax.while_loop(lambda h: h < 0, jax.grad(cell), 0.0),
    "cond": lambda cell: jax.lax.cond(True, cell, lambda h: h, 0.0),
}


@pytest.mark.parametrize("route", ROUTES)
def test_strict_refuses_an_escape_from_unjitted_control_flow(route):
    weights = {}

    def cell(h):
        gc.collect(1)  # As happens during a long trace.
        return h * weights.setdefault("w", h * 0.5)

    with installed(strict=True):
        with pytest.raises(safetrain.TracerEscapeError, match=r"`weights\['w'\]`"):
            ROUTES[route](cell)
        weights.clear()
        ROUTES[route](lambda h: jax.nn.relu(h))
    with installed():
        ROUTES[route](lambda h: cell(h))


def test_a_loop_is_not_blamed_for_other_tracers(library):
    def outer(x):
        with jax.ensure_compile_time_eval():
            return x * ROUTES["scan"](library.remember)[0]

    with installed(strict=True):
        assert jax.jit(outer)(2.0) == 6
        assert jax.grad(lambda x: ROUTES["scan"](lambda h: h * x)[0])(1.0) == 6
