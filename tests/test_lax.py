import inspect

import jax
import jax.numpy as jnp
import pytest

from safetrain import lax
from safetrain._compile.eager import run_eagerly
from tests.probes import assert_same, compiles, gc_off, live_bytes, no_compiles

X = jnp.arange(4.0)
CALLS = {
    "cond": lambda lax, w: lax.cond(w[0] > 1, lambda x: x * w, lambda x: jax.nn.relu(x - w), X),
    "switch": lambda lax, w: lax.switch(1, [lambda x: x, lambda x: {"a": x * w}["a"]], X),
    "scan": lambda lax, w: lax.scan(lambda c, x: (c + x * w[0], c), 0, X, reverse=True),
    "while_loop": lambda lax, w: lax.while_loop(lambda x: x[0] < 9, lambda x: x + w, X),
    "fori_loop": lambda lax, w: lax.fori_loop(0, 3, lambda i, x: x * w + i, X),
    "map": lambda lax, w: lax.map(lambda x: x * w, X, batch_size=3),
}


@pytest.mark.parametrize("name", lax.__all__)
def test_same_results_one_compile_and_nothing_kept(name):
    call = CALLS[name]
    assert inspect.signature(getattr(lax, name)) == inspect.signature(getattr(jax.lax, name))
    call(lax, X + 1)
    with gc_off(), no_compiles():
        before = live_bytes()
        call(lax, X + 2)
        assert live_bytes() == before
        ours = call(lax, X + 3)
    with compiles() as upstream:
        assert_same(ours, call(jax.lax, X + 3))
    assert upstream


@pytest.mark.parametrize("name", lax.__all__)
def test_under_a_trace_they_are_jaxs(name):
    ours, theirs = (jax.make_jaxpr(lambda w: CALLS[name](m, w))(X) for m in (lax, jax.lax))
    assert str(ours) == str(theirs)


def test_a_changed_constant_or_bound_is_seen():
    for n, step in [(2, 1), (3, 1), (3, 2)]:
        assert lax.fori_loop(0, n, lambda i, x: x + step, 0) == n * step


def test_effects_run_and_errors_are_jaxs():
    seen = []
    lax.fori_loop(0, 2, lambda i, _: jax.debug.callback(seen.append, i, ordered=True), None)
    jax.effects_barrier()
    assert seen == [0, 1]
    with pytest.raises(TypeError, match="carry"):
        lax.scan(lambda c, x: (X, None), 0.0, X)


@pytest.mark.parametrize("base", [0.99, jnp.float32(-1.01), 3, jnp.array([0.5 + 0.5j])])
def test_integer_powers_match_and_compile_once(base):
    counts = [jnp.int32(n) for n in (5, 6, 17, 300)]
    power = lambda n: base**n
    run_eagerly(power, counts[0])
    with no_compiles():
        ours = [run_eagerly(power, n) for n in counts]
    theirs = [power(n) for n in counts]
    assert_same(ours, theirs)
    assert jax.typeof(ours[0]) == jax.typeof(theirs[0])
