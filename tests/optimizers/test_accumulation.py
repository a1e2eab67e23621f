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


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def test_a_gpu_gets_a_branch_only_where_the_inner_optimizer_is_dear(as_on_a_gpu):
    def branches(inner):
        tx = optax.MultiSteps(inner, 4)
        trace = jax.make_jaxpr(lambda *args: tx.update(*args))(GRADS, tx.init(GRADS), GRADS)
        return any(eqn.primitive.name == "cond" for eqn in trace.eqns)

    assert branches(optax.adam(0.1)) == (jax.default_backend() != "gpu")
    as_on_a_gpu()
    noisy = upstream.stateless(lambda u, p: jax.debug.print("{}", u) or u)
    assert [branches(tx) for tx in (optax.adam(0.1), optax.contrib.muon(0.1), noisy)] == [0, 1, 1]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("inner", [upstream.adamw(0.1), upstream.noisy_sgd(0.1, key=0)])
def test_a_gpus_program_gives_the_same(inner, dtype, as_on_a_gpu):
    tx, grads = optax.MultiSteps(inner, 3), GRADS.astype(dtype)
    expected = trajectory(tx, grads)
    as_on_a_gpu()
    assert_same(trajectory(tx, grads), expected, rtol=1e-5 if dtype is jnp.float32 else 2e-2)
    updates = trajectory(optax.MultiSteps(optax.sgd(1.0), 2), GRADS.at[0].set(jnp.nan))[0]
    assert not updates[0].any() and jnp.isfinite(updates[2:]).all()


def test_a_step_that_a_gpu_throws_away_spoils_no_gradient(as_on_a_gpu):
    def after_a_window(params, b2):
        tx = optax.MultiSteps(optax.adamw(0.1, b2=b2), 2)
        state = tx.init(params)
        for scale in 0.0, 1.0:  # Adam's root has no slope at the first of these gradients.
            updates, state = tx.update(scale * params, state, params)
            params += updates
        return params.sum()

    gradient = lambda: jax.jit(jax.grad(after_a_window, (0, 1)))(jnp.ones(2), 0.9)
    expected = gradient()
    as_on_a_gpu()
    assert_same(gradient(), expected)
    assert jnp.isfinite(expected[0]).all()


@pytest.mark.parametrize("skip", [None, upstream.skip_not_finite])
@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_under_shard_map(skip, on_a_gpu, as_on_a_gpu):
    if on_a_gpu:
        as_on_a_gpu()
    mesh, spec = jax.sharding.Mesh(jax.devices()[:4], "x"), jax.P("x")

    def second_update(ox):
        tx = ox.MultiSteps(ox.adamw(0.1), 2, should_skip_update_fn=skip)
        twice = lambda p: tx.update(p, tx.update(p, tx.init(p), p)[1], p)[0]
        return jax.jit(jax.shard_map(twice, mesh=mesh, in_specs=spec, out_specs=spec))(GRADS)

    assert_same(second_update(optax), second_update(upstream))
