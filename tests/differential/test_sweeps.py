"""Seeded random sweeps: one program, rebuilt in each trial with other numbers and callbacks."""

import functools
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import safetrain
from safetrain._compile import specialization
from safetrain._compile.numbers import literals
from tests.differential.harness import assert_agree
from tests.differential.test_generated import SETTINGS, TRANSFORMATIONS
from tests.differential.test_table import ones, with_slope

SEEDS = 40
QUICK_SEEDS = 4
# Few enough that numbers meet and part, and equal the constants of the operations.
VALUES = 0.5, 1.0, 2.0, 0.3, 1.7, 3.0
KINDS = float, float, np.float32, np.float64, lambda n: np.array(n, "f"), lambda n: int(n + 1)


def scheduled(lib, a, b, x):
    schedule = lib.optax.warmup_cosine_decay_schedule(0.0, a, 1 + int(3 * b), 20 + int(9 * a))
    return x * schedule(jnp.arange(4) * 3)


def updated(lib, a, b, x):
    tx = lib.optax.sgd(float(a), momentum=float(b) / 8)
    return tx.update(x, tx.update(x, tx.init(x))[1])[0]


def logged(log, a, x):
    jax.debug.callback(lambda total: log.append(np.float32(total * a)), x.sum(), ordered=False)
    return x


def on_the_host(a, x):
    shift = jax.pure_callback(lambda: np.float32(a), jax.ShapeDtypeStruct((), np.float32))
    return x + shift


def repeatedly(a, b, x):
    count = jax.lax.while_loop(lambda n: n < 3 * a, lambda n: n + b, jnp.zeros(()))
    return x + count


# Each takes the trial, two of its numbers and a vector, and gives a vector.
OPERATIONS = [
    lambda t, a, b, x: x * a + b,
    lambda t, a, b, x: x / a + 1.0 / (b + x**2),
    lambda t, a, b, x: (1 + x**2) ** (a / 4) * 2.0,
    lambda t, a, b, x: jnp.clip(jax.nn.leaky_relu(x - a, b), -a, 9 * b),
    lambda t, a, b, x: x * jax.random.bernoulli(jax.random.key(int(9 * a)), b / 4, (4,)) + x,
    lambda t, a, b, x: x + jax.lax.dynamic_slice(jnp.arange(9.0), (int(a),), (4,)),
    lambda t, a, b, x: x + jnp.ones(1 + int(a)).sum() * b,
    lambda t, a, b, x: t.lib.lax.scan(lambda c, y: (c * a / 4 + y,) * 2, x[0] * b, x)[1],
    lambda t, a, b, x: t.lib.lax.cond(a > b, lambda: x * a, lambda: x + b),
    lambda t, a, b, x: t.lib.lax.fori_loop(0, 1 + int(a), lambda i, y: jnp.tanh(y) + b, x),
    lambda t, a, b, x: t.lib.jit(lambda y: y * a)(jax.jit(lambda y: y + b)(x)),
    lambda t, a, b, x: jax.checkpoint(lambda y: jnp.tanh(y / a) * b)(x),
    lambda t, a, b, x: with_slope(types.SimpleNamespace(slope=float(a)))(x) * b,
    lambda t, a, b, x: repeatedly(a, b, x),
    lambda t, a, b, x: scheduled(t.lib, a, b, x),
    lambda t, a, b, x: updated(t.lib, a, b, x),
    lambda t, a, b, x: logged(t.log, a, x),
    lambda t, a, b, x: on_the_host(a, x),
]


def sweep(seed, lib, see):
    rng = random.Random(seed)
    operations = rng.choices(OPERATIONS, k=rng.randint(2, 4))
    kinds = rng.choices(KINDS, k=3)
    uses = [rng.choices(range(3), k=2) for _ in operations]
    transforms, setting = rng.choices(TRANSFORMATIONS, k=rng.randint(0, 1)), rng.choice(SETTINGS)

    def build(values):
        trial = types.SimpleNamespace(lib=lib, log=[])
        own = [kind(value) for kind, value in zip(kinds, values, strict=True)]

        def fn(x):
            for operation, (i, j) in zip(operations, uses, strict=True):
                x = operation(trial, own[i], own[j], x)
            return x

        return lib.jit(fn), trial.log

    def run(jitted, log):
        for f in (jitted, *(transform(lib, jitted) for transform in transforms)):
            see(lambda: f(ones() * np.arange(1, 5, dtype="f")))
        jax.effects_barrier()
        see(lambda: np.sort(log))

    with setting():
        trials, values = [], rng.choices(VALUES, k=3)
        for _ in range(5):
            values = [rng.choice([value, *VALUES]) for value in values]
            trials.append(build(values))
            run(*trials[-1])
        for trial in trials:  # Each living function still has its own numbers and callbacks.
            run(*trial)


@pytest.mark.parametrize(
    "seed",
    [pytest.param(s, marks=[] if s < QUICK_SEEDS else pytest.mark.full) for s in range(SEEDS)],
)
def test_agrees_with_upstream(seed):
    assert_agree(functools.partial(sweep, seed))


def test_it_sees_a_program_that_is_given_another_trials_numbers(monkeypatch):
    safetrain.clear_cache()
    first = {}
    stale = lambda pattern, *rest: first.setdefault(pattern, literals.Values(pattern, *rest))
    monkeypatch.setattr(specialization, "Values", stale)
    with pytest.raises(AssertionError, match="outcome"):
        for seed in range(QUICK_SEEDS):
            assert_agree(functools.partial(sweep, seed))
