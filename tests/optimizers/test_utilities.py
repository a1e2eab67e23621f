"""Utilities with a loop or a branch are one program, even when they are given Python numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax as upstream
import pytest

from safetrain import optax
from safetrain._optimizers import runner, wrappers
from tests.probes import assert_same, no_compiles

X = jnp.cos(jnp.arange(12.0) ** 2).reshape(4, 3)
SPD = X.T @ X + jnp.eye(3)
CTC = X[None], jnp.zeros((1, 4)), jnp.array([[0, 1]]), jnp.zeros((1, 2))
CALLS = {
    "nnls": lambda ox, n: ox.nnls(X, X[:, 0], 5, L=10.0 + n),
    "root": lambda ox, n: ox.matrix_inverse_pth_root(SPD + n, 4, ridge_epsilon=1e-4),
    "power": lambda ox, n: ox.power_iteration(SPD + n, num_iters=7),
    "periodic": lambda ox, n: ox.periodic_update({"w": X}, {"w": -X}, n, update_period=3),
    "l1_ball": lambda ox, n: ox.projections.projection_l1_ball(X, 1.5 + 2 * n),
    "ctc": lambda ox, n: ox.ctc_loss(CTC[0] * n, *CTC[1:], blank_id=2),
}


@pytest.mark.parametrize("name", CALLS)
def test_later_calls_are_not_traced(name, monkeypatch):
    call = CALLS[name]
    expected = [call(upstream, n) for n in range(4)]
    results = [call(optax, 0)]
    refuse = lambda *args, **kwargs: pytest.fail("it was traced, or ran operation by operation")
    for place in (runner, "optax_call"), (runner, "run_eagerly"), (wrappers, "run_eagerly"):
        monkeypatch.setattr(*place, refuse)
    with no_compiles():
        results += [call(optax, n) for n in range(1, 4)]
    assert_same(results, expected, rtol=1e-4, atol=1e-5)


def test_a_setting_that_changes_is_seen():
    for n in (1, 2, 3, 4, 2):
        assert_same(optax.nnls(X, X[:, 0], n), upstream.nnls(X, X[:, 0], n), rtol=1e-5, atol=1e-6)
        ours, theirs = (ox.matrix_inverse_pth_root(SPD, n)[0] for ox in (optax, upstream))
        assert_same(ours, theirs, rtol=1e-4, atol=1e-6)


def test_numpy_inputs_gradients_and_errors_are_upstreams():
    host = np.asarray(X, np.float64)
    assert_same(optax.nnls(host, host[:, 0], 5), upstream.nnls(host, host[:, 0], 5), rtol=1e-5)
    ours, theirs = (jax.grad(lambda x: ox.nnls(x, X[:, 1], 5).sum())(X) for ox in (optax, upstream))
    assert_same(ours, theirs, rtol=1e-4, atol=1e-6)
    with pytest.raises(TypeError, match=r"nnls\(\) missing 1 required positional argument"):
        optax.nnls(X, X[:, 0])
