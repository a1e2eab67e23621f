import jax
import jax.numpy as jnp
import optax as upstream
import pytest

from safetrain import optax
from tests.probes import assert_same

GRADS = jnp.cos(jnp.arange(24.0)).reshape(12, 2)


def trajectory(tx, grads):
    def step(state, grad):
        updates, state = tx.update(grad, state, grad)
        return state, (updates, state, tx.has_updated(state))

    return jax.lax.scan(step, tx.init(grads[0]), grads)[1]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {"every_k_schedule": 1},
        {"every_k_schedule": 3, "use_grad_mean": False},
        {"every_k_schedule": lambda step: step + 1},
        {"every_k_schedule": 2, "should_skip_update_fn": upstream.skip_not_finite},
    ],
)
def test_upstreams_results_and_state(options, dtype):
    grads = GRADS.astype(dtype)
    if "should_skip_update_fn" in options:
        grads = grads.at[3:5].set(jnp.nan)
    ours, theirs = (
        trajectory(ox.MultiSteps(ox.adamw(0.1), **options), grads) for ox in (optax, upstream)
    )
    if dtype is jnp.float32:
        assert_same(ours, theirs, rtol=1e-5)
    else:
        # XLA rounds a fused expression differently, which shows where terms near 0.03 cancel.
        assert_same(ours, theirs, rtol=2e-2, atol=1e-4)


@pytest.mark.parametrize(("module", "expected"), [(optax, 3), (upstream, 12)])
def test_how_often_the_inner_optimizer_runs(module, expected):
    runs = []
    counted = upstream.stateless(lambda u, p: jax.debug.callback(runs.append, u) or u)
    jax.block_until_ready(trajectory(module.MultiSteps(counted, 4), GRADS))
    jax.effects_barrier()
    assert len(runs) == expected


def test_a_nan_spoils_one_window_and_not_the_rest():
    tx = optax.MultiSteps(optax.apply_if_finite(optax.sgd(1.0), 5), 2)
    updates = trajectory(tx, GRADS.at[0].set(jnp.nan))[0]
    assert_same(updates[:4], jnp.zeros((4, 2)).at[3].set(-GRADS[2:4].mean(0)))


def test_a_window_of_no_steps_is_refused():
    with pytest.raises(ValueError, match="every_k_schedule is 0"):
        optax.MultiSteps(optax.sgd(0.1), 0)
