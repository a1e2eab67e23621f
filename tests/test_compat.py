import jax
import jax.numpy as jnp

from safetrain import _compat


def test_staging_is_told_from_eager_transformations():
    seen = []

    def probe(x):
        seen.append(_compat.is_staging())
        return x.sum()

    x = jnp.ones(2)
    for call in (probe, jax.grad(probe), jax.vmap(probe)):
        call(x)
    jax.jit(jax.grad(probe))(x)
    jax.lax.map(probe, x)
    assert seen == [False, False, False, True, True]


def test_inner_tracers_descend_from_the_outer_trace():
    found = []

    def outer(x):
        mine = _compat.current_trace()

        def inner(y):
            found.append(mine in list(_compat.lineage(_compat.trace_of(y))))
            return y.sum()

        return jax.grad(inner)(x), jax.vmap(inner)(x), jax.lax.map(inner, x)

    jax.make_jaxpr(outer)(jnp.ones(2))
    assert found == [True] * 3


def test_captured_values_become_arguments():
    weights = jnp.arange(3.0)
    closed = jax.make_jaxpr(lambda x: x * weights)(weights)
    jaxpr = _compat.without_consts(_compat.with_equations(closed, closed.jaxpr.eqns))
    assert _compat.open_jaxpr(closed)[1][0] is weights
    assert _compat.open_jaxpr(jaxpr)[1] == []
    (result,) = jax.core.eval_jaxpr(jaxpr, (), jnp.ones(3), weights)
    assert result.tolist() == [0, 1, 2]
