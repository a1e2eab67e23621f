"""Each check of JAX's internals passes, and reports the change that it is there for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import safetrain
from safetrain._jax import checks, errors, jaxprs, rules, settings, traces
from tests.probes import no_compiles


@pytest.fixture(autouse=True)
def _first_use():
    checks.verify.cache_clear()


def test_they_pass_wherever_the_first_use_is_and_compile_nothing():
    with (
        no_compiles(),
        jax.checking_leaks(),
        jax.disable_jit(),
        jax.numpy_dtype_promotion("strict"),
    ):
        checks.verify()
    checks.verify.cache_clear()
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        f = jax.shard_map(safetrain.jit(jnp.sin), in_specs=jax.P(), out_specs=jax.P())
        assert jax.jit(jax.grad(f))(0.0) == 1


@pytest.mark.parametrize(
    ("module", "name", "broken", "assumption"),
    [
        (traces, "trace_of", lambda tracer: None, "leads to its trace"),
        (traces, "lineage", lambda trace: iter([trace]), "traces around it"),
        (traces, "_is_recording", lambda trace: False, "leads to its trace"),
        (jaxprs, "INTEGER_POW", None, "each primitive"),
        (jaxprs, "captured_tracers", lambda traced: [], "what it captured"),
        (jaxprs, "donated_leaves", lambda traced: traced.renamed, "what it donates"),
        (settings, "trace_settings", lambda: 0, "settings have changed"),
        (settings, "compiler_settings", lambda: 0, "settings have changed"),
        (rules, "_is_trusted", lambda module: True, "derivative rules"),
    ],
)
def test_a_changed_jax_is_reported_on_every_use(module, name, broken, assumption, monkeypatch):
    monkeypatch.setattr(module, name, broken)
    for _ in range(2):
        with pytest.raises(safetrain.UnsupportedJaxError, match=f"{jax.__version__}.*{assumption}"):
            safetrain.jit(lambda x: x)(1.0)


def test_unrecognised_rules_are_only_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(rules, "_closure", lambda fn: {})
    assert jax.grad(safetrain.jit(lambda x: jax.nn.relu(x)))(1.0) == 1
    assert "does not recognise the derivative rules" in caplog.text
    caplog.clear()


def test_staging_is_told_from_eager_transformations():
    seen = []

    def probe(x):
        seen.append(traces.is_staging())
        return x.sum()

    x = jnp.ones(2)
    for call in (probe, jax.grad(probe), jax.vmap(probe)):
        call(x)
    jax.jit(jax.grad(probe))(x)
    jax.lax.map(probe, x)
    assert seen == [False, False, False, True, True]


def error_of(fn, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        jax.block_until_ready(fn(*args, **kwargs))
    return caught.value


def deleted_array():
    array = jnp.ones(3)
    array.delete()
    return array


def error_of_one_buffer_twice(donated):
    x = jnp.ones(3)
    return error_of(jax.jit(lambda x, y: (x + y, x - y), donate_argnums=donated), x, x)


def test_a_deleted_array_is_recognised():
    consume, donated = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.ones(3)
    assert errors.is_about_a_deleted_array(error_of(consume, deleted_array()))
    consume(donated)  # From here on, calls take JAX's fast path.
    assert errors.is_about_a_deleted_array(error_of(consume, donated))
    assert errors.is_about_a_deleted_array(error_of(jax.jit(lambda x: x + donated), 1.0))
    assert not errors.is_about_a_deleted_array(error_of_one_buffer_twice(donated=0))


def test_a_refused_donation_is_recognised():
    for donated in 0, 1, (0, 1):
        assert errors.is_about_donation(error_of_one_buffer_twice(donated))
    consume = jax.jit(lambda x: x + 1, donate_argnums=0)
    assert not errors.is_about_donation(error_of(consume, deleted_array()))


def test_a_refused_move_between_devices_is_recognised():
    first, second = jax.devices("cpu")[:2]
    with jax.default_device(first):
        free = jnp.ones(3)
    on_first, on_second = jax.device_put(free, first), jax.device_put(free, second)
    with jax.transfer_guard("disallow"):
        assert errors.is_refused_move_between_devices(error_of(jnp.add, free, on_second))
        assert not errors.is_refused_move_between_devices(error_of(jnp.add, np.ones(3), on_second))
        assert not errors.is_refused_move_between_devices(error_of(jnp.add, on_first, on_second))


def test_the_line_that_made_a_dead_tracer_is_found():
    kept = []
    keep = lambda x: kept.append(jax.lax.neg(x))
    jax.jit(keep)(1.0)
    line = errors.line_that_made_the_tracer(error_of(jax.lax.optimization_barrier, kept[0]))
    assert line.startswith(f"{__file__}:{keep.__code__.co_firstlineno}:")
    assert line.endswith("<lambda>)")
    # This error names the line that made a living tracer.
    near_miss = error_of(jax.jit(lambda: bool(jnp.ones(()) + 1)))
    assert f"line {__file__}" in str(near_miss)
    assert errors.line_that_made_the_tracer(near_miss) is None


def test_a_function_in_place_of_an_array_is_recognised():
    identity = jax.jit(lambda x: x)
    assert errors.is_about_a_function_as_argument(error_of(identity, lambda: None))
    assert not errors.is_about_a_function_as_argument(error_of(identity, "function"))


def test_a_refused_keyword_is_told_from_the_one_that_python_suggests():
    update = lambda *, value: None
    names = "value", "value_fn", "values", "grad"
    assert errors.keywords_named_by(error_of(update, value=1, values=1), names) == {"values"}
    assert errors.keywords_named_by(error_of(update, value=1, value_fn=1), names) == {"value_fn"}
    assert errors.keywords_named_by(error_of(update), names) == {"value"}
    assert errors.keywords_named_by(error_of(lambda: len(1)), names) == set()
