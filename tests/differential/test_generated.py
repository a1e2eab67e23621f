"""Seeded random programs: transformations around `jit`, and changes between the calls."""

import contextlib
import functools
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.differential.harness import assert_agree
from tests.differential.test_table import DEVICES, Box, halved, ones, with_slope

SEEDS = 120
QUICK_SEEDS = 16


def in_scan(fn):
    return lambda x: jax.lax.scan(lambda carry, _: (fn(carry), None), x, length=2)[0]


# Each takes the world, and gives a function from vectors to vectors that reads it when traced.
OPERATIONS = [
    lambda world: lambda x: x * world.number,
    lambda world: lambda x: x + world.array,
    lambda world: lambda x: x - world.table,
    lambda world: lambda x: x * world.large[:4],
    lambda world: lambda x: jnp.roll(x, int(world.number)),
    lambda world: lambda x: jax.nn.relu(x - world.number),
    lambda world: lambda x: jax.lax.cond(x[0] > world.number, jnp.sin, jnp.cos, x),
    lambda world: lambda x: in_scan(lambda y: jnp.tanh(y * world.array))(x),
    lambda world: lambda x: in_scan(jax.jit(lambda y: y * world.array))(x),
    lambda world: lambda x: with_slope(types.SimpleNamespace(slope=world.number))(x),
    lambda world: lambda x: jax.checkpoint(lambda y: jnp.sin(y) * world.number)(x),
]

# Each takes the library, and wraps a function from vectors to vectors.
TRANSFORMATIONS = [
    lambda lib, f: jax.grad(lambda x: (f(x) ** 2).sum()),
    lambda lib, f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])).sum(0),
    lambda lib, f: lambda x: jax.jvp(f, (x,), (x,))[1],
    lambda lib, f: lambda x: lib.lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    lambda lib, f: lambda x: lib.jit(lambda y: f(y))(x),
    lambda lib, f: lambda x: lib.jit(lambda y: f(y)).lower(x).compile()(x),
    lambda lib, f: lambda x: jax.jit(lambda y: f(y))(x),
    lambda lib, f: lambda x: f(x) + jnp.zeros_like(jax.eval_shape(f, x)),
    lambda lib, f: halved(f),
]

SETTINGS = [
    contextlib.nullcontext,
    contextlib.nullcontext,
    jax.enable_x64,
    lambda: jax.default_device(DEVICES[1]),
    lambda: jax.default_matmul_precision("float32"),
]


def generated(seed, lib, see):
    rng = random.Random(seed)
    number = lambda: rng.choice([0.5, 1.0, 2.0])
    world = types.SimpleNamespace(number=1.0, array=ones(), table=np.ones(4, "f"), large=ones(4096))
    steps = [make(world) for make in rng.choices(OPERATIONS, k=rng.randint(1, 3))]
    options = rng.choice([{}, {"donate_argnums": 0}, {"static_argnames": "n"}])
    pack = rng.choice([lambda x: x, lambda x: {"x": x}, Box])

    def rebuild():
        def fn(packed, n):
            return functools.reduce(lambda x, step: step(x), steps, jax.tree.leaves(packed)[0]) * n

        return lib.jit(fn, **options)

    def refill():
        # JAX may or may not see this from a living function, so each table gets a new one.
        world.table[:] = number()
        return rebuild()

    changes = [
        lambda: setattr(world, "number", number()),
        lambda: setattr(world, "array", ones(4, number())),
        lambda: setattr(world, "large", ones(4096, number())),
        lambda: jitted.clear_cache(),
        rebuild,
        rebuild,
        refill,
    ]
    jitted = rebuild()
    for _ in range(5):
        n = rng.choice([1, 2])
        f = lambda x: jitted(pack(x), n=n)
        for transform in rng.choices(TRANSFORMATIONS, k=rng.randint(0, 2)):
            f = transform(lib, f)
        x = rng.choice([lambda x: x, lambda x: jax.device_put(x, DEVICES[2])])(ones() * number())
        with rng.choice(SETTINGS)():
            see(lambda: f(x), x, world.array, world.large)
        for change in rng.choices(changes, k=2):
            jitted = change() or jitted


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize(
    "seed",
    [pytest.param(s, marks=[] if s < QUICK_SEEDS else pytest.mark.full) for s in range(SEEDS)],
)
def test_agrees_with_upstream(seed):
    assert_agree(functools.partial(generated, seed))
