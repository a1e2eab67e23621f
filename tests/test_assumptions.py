"""Each check of JAX's internals passes, and reports the change that it is there for."""

import jax
import jax.numpy as jnp
import pytest

import safetrain
from safetrain._jax import checks, jaxprs, rules, settings, traces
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
        (traces, "_stages", lambda trace: False, "leads to its trace"),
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
