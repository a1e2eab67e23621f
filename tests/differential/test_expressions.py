"""Seeded random expressions, swept over their numbers, on inputs that provoke XLA's simplifier.

Sharing a number may change the last bits of a float, and nothing else. So each value on the way to
a result is close to `jax.jit`'s, and finite where that is, and whole numbers are equal.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import safetrain
from safetrain._compile.numbers import rule, sharing
from tests.probes import compiles

SEEDS, QUICK_SEEDS = 50, 6
SPECIAL = 0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 3.0, np.inf, -np.inf, np.nan
ORDINARY = 0.1, 0.3, 0.7, 1.5, -2.5, 10.0, 41.0, 47.0, 55.0, 1e-3, 1e3
INPUTS = 0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-30, 1e30, 6e4, 1e-4, 100.0, -100.0


def by_cond(f, x, c):
    return lax.cond(x[2] > 0, f, lambda x, c: x, x, c)


def by_map(f, x, c):
    c = jnp.asarray(c)
    return lax.map(lambda row: f(row, c), jnp.stack([x, x]))[1]


def by_carry(f, x, c):
    return lax.scan(lambda c, row: (c, f(row, c)), c, jnp.stack([x, x]))[1][1]


def by_while(f, x, c):
    c = jnp.asarray(c)
    return lax.while_loop(lambda s: s[0] < x[2], lambda s: (s[0] + 1, f(s[1], c)), (0.0, x))[1]


# The ways in which a number reaches its use `f(x, c)`.
ROUTES = [
    *[lambda f, x, c: f(x, c)] * 5,
    lambda f, x, c: f(x, jnp.full(x.shape, c, x.dtype)),
    lambda f, x, c: f(x, jnp.asarray(c) + 1),
    lambda f, x, c: f(x, 1 - jnp.asarray(c)),
    lambda f, x, c: jax.jit(f)(x, c),
    lambda f, x, c: jax.checkpoint(f)(x, c),
    by_cond,
    by_map,
    by_carry,
    by_while,
]
# None of these magnifies a last bit without bound, so a difference beyond rounding is a fault.
USES = [
    lambda x, c: x * c,
    lambda x, c: x / c,
    lambda x, c: x * c / c,
    lambda x, c: x * c * 0.1,
    lambda x, c: x + c - c,
    lambda x, c: c / x,
    lambda x, c: 1 / (x + c),
    lambda x, c: c * (abs(x) < 50) * x,
    lambda x, c: x * ((abs(x) < 50) / c).astype(x.dtype),
    lambda x, c: abs(x) ** c,
    lambda x, c: x**c,
    lambda x, c: (x**c) ** (1 / jnp.asarray(c)),
    lambda x, c: jnp.log(jnp.exp(x) * c),
    lambda x, c: jnp.log(jnp.exp(x) + abs(c)),
    lambda x, c: jnp.sqrt(x * x + abs(c)),
    lambda x, c: jnp.maximum(x, c),
    lambda x, c: jnp.where(jnp.asarray(c) > 0, x / c, x),
    lambda x, c: jax.nn.leaky_relu(x, c),
]
WHOLE_USES = [
    lambda x, c: jnp.floor(x / c),
    lambda x, c: jnp.ceil(x * c),
    lambda x, c: jnp.round(x / c / 3),
    lambda x, c: jnp.floor(x * c * 0.1),
    lambda x, c: jnp.floor(x / 10 * c + 0.5),
    lambda x, c: jnp.floor(jnp.log(x) / jnp.log(c)),
    lambda x, c: jnp.floor(x * (1 / jnp.asarray(c))),
    lambda x, c: jnp.clip(x / c, -999, 999).astype(int).astype(x.dtype),
    lambda x, c: x // c,
    lambda x, c: (x / c >= 1).astype(x.dtype),
]


def sweep(seed):
    """Raises unless it agrees with JAX. Returns how many trials compiled nothing."""
    rng = random.Random(seed)
    dtype = rng.choice([np.float32, np.float32, np.float16])
    uses = [*rng.choices(USES, k=3), *rng.choices(WHOLE_USES, k=2)]
    routes = rng.choices(ROUTES, k=len(uses))
    is_captured = rng.random() < 0.2
    with np.errstate(over="ignore"):
        x = np.array([*INPUTS, *range(2, 500)]).astype(dtype)

    def build(route, use, number):
        number = jnp.asarray(number, dtype) if is_captured else number
        return lambda x: route(lambda x, c: use(x, c).astype(dtype), x, number)

    shared = 0
    for route, use in zip(routes, uses, strict=True):
        safetrain.clear_cache()
        for number in [*rng.sample(ORDINARY, 4), *rng.sample(SPECIAL, 2)]:
            theirs = np.asarray(jax.jit(build(route, use, number))(x))
            with compiles() as names:
                ours = np.asarray(safetrain.jit(build(route, use, number))(x))
            shared += not names
            is_finite, limits = np.isfinite(theirs), np.finfo(dtype)
            rtol, atol = (0, 0) if use in WHOLE_USES else (16 * limits.eps, limits.tiny)
            where = f"seed {seed}, line {use.__code__.co_firstlineno}, {dtype}, number {number}"
            np.testing.assert_allclose(
                ours[is_finite], theirs[is_finite], rtol, atol, err_msg=where
            )
    return shared


@pytest.mark.parametrize(
    "seed",
    [pytest.param(s, marks=[] if s < QUICK_SEEDS else pytest.mark.full) for s in range(SEEDS)],
)
def test_only_last_bits_differ(seed):
    sweep(seed)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(SEEDS, SEEDS + 10))
def test_so_too_when_all_numbers_are_arguments(seed):
    before = safetrain.configure_cache(share_numbers="always")
    try:
        sweep(seed)
    finally:
        safetrain.configure_cache(**before)


def test_trials_do_share_and_a_rule_that_allows_everything_is_caught(monkeypatch):
    assert sweep(0) >= 4
    monkeypatch.setattr(sharing, "judge", lambda eqn, operands: rule.Verdict(rule.UNKNOWN))
    with pytest.raises(AssertionError, match="seed"):
        for seed in range(QUICK_SEEDS):
            sweep(seed)
