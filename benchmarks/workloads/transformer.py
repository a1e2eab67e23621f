"""One small causal transformer in Linen, NNX and Equinox, and its step with seven numbers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks.spec import Unavailable

VOCABULARY, WIDTH, HEADS, DEPTH, LENGTH = 64, 32, 4, 2, 16
LIBRARIES = "Linen", "NNX", "Equinox"
Drop = Callable[[jax.Array], jax.Array]


class Numbers(NamedTuple):
    peak: float
    warm_up: int
    total: int
    b1: float
    weight_decay: float
    dropout: float
    smoothing: float


def draw(trial: int) -> Numbers:
    """What a random search would try."""
    rng = np.random.default_rng(trial)
    return Numbers(
        peak=10 ** rng.uniform(-4, -2),
        warm_up=int(rng.integers(5, 500)),
        total=int(rng.integers(1_000, 20_000)),
        b1=rng.uniform(0.8, 0.95),
        weight_decay=10 ** rng.uniform(-4, -1),
        dropout=rng.uniform(0.05, 0.3),
        smoothing=rng.uniform(0.01, 0.2),
    )


def tokens(rows: int) -> jax.Array:
    return jnp.array(np.random.default_rng(0).integers(VOCABULARY, size=(rows, LENGTH + 1)))


class Model(NamedTuple):
    """Its parameters, `apply(params, tokens, drop)` and its library's `dropout(rate, x, key)`."""

    params: Any
    apply: Callable[[Any, jax.Array, Drop], jax.Array]
    dropout: Callable[[float, jax.Array, jax.Array], jax.Array]


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array, drop: Drop = lambda x: x) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        for _ in range(DEPTH):
            attend = nn.MultiHeadAttention(HEADS)
            x += drop(attend(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens)))
            x += drop(nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


class _LinenMlp(nn.Module):
    """For quick runs, since attention is most of the time to compile."""

    @nn.compact
    def __call__(self, tokens: jax.Array, drop: Drop = lambda x: x) -> jax.Array:
        return nn.Dense(VOCABULARY)(drop(nn.gelu(nn.Embed(VOCABULARY, WIDTH)(tokens))))


class _NnxBlock(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.before, self.between = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)


class _NnxModel(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.List([_NnxBlock(rngs) for _ in range(DEPTH)])
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array, drop: Drop) -> jax.Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x += drop(block.attend(block.before(x), mask=nnx.make_causal_mask(tokens)))
            x += drop(block.down(nnx.gelu(block.up(block.between(x)))))
        return self.head(self.norm(x))


def _linen(kind: type[nn.Module], key: jax.Array) -> Model:
    net = kind()
    return Model(
        net.init(key, np.zeros((1, LENGTH), np.int32)),
        net.apply,  # type: ignore[arg-type]
        lambda rate, x, key: nn.Dropout(rate, deterministic=False)(x, rng=key),
    )


def _nnx(key: jax.Array) -> Model:
    graph, params = nnx.split(_NnxModel(nnx.Rngs(key)))
    return Model(
        params,
        lambda params, tokens, drop: nnx.merge(graph, params)(tokens, drop),
        lambda rate, x, key: nnx.Dropout(rate)(x, rngs=key),
    )


def _equinox(key: jax.Array) -> Model:
    try:
        import equinox as eqx
    except ImportError:
        raise Unavailable("Equinox is not installed") from None
    keys = iter(jax.random.split(key, 2 * DEPTH + 2))
    blocks = [
        (
            eqx.nn.LayerNorm(WIDTH),
            eqx.nn.MultiheadAttention(HEADS, WIDTH, key=next(keys)),
            eqx.nn.LayerNorm(WIDTH),
            eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=next(keys)),
        )
        for _ in range(DEPTH)
    ]
    embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=next(keys))
    head = eqx.nn.LayerNorm(WIDTH), eqx.nn.Linear(WIDTH, VOCABULARY, key=next(keys))
    params, rest = eqx.partition((embed, blocks, head), eqx.is_array)

    def apply(params: Any, tokens: jax.Array, drop: Drop) -> jax.Array:
        def each(layer: Any, x: jax.Array) -> jax.Array:
            return jax.vmap(jax.vmap(layer))(x)

        embed, blocks, (norm, head) = eqx.combine(params, rest)
        x, mask = each(embed, tokens), jnp.tri(tokens.shape[1], dtype=bool)
        for before, attend, between, mlp in blocks:
            x += drop(jax.vmap(functools.partial(attend, mask=mask))(*[each(before, x)] * 3))
            x += drop(each(mlp, each(between, x)))
        return each(head, each(norm, x))

    return Model(params, apply, lambda rate, x, key: eqx.nn.Dropout(rate)(x, key=key))


def model(library: str, seed: int | jax.Array) -> Model:
    key = jax.random.key(seed)
    if library.startswith("Linen"):
        return _linen(_LinenMlp if library == "Linen MLP" else LinenModel, key)
    return {"NNX": _nnx, "Equinox": _equinox}[library](key)


def optimizer(n: Numbers) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0.0, n.peak, n.warm_up, n.total)
    return optax.adamw(schedule, b1=n.b1, weight_decay=n.weight_decay)


def first_state(net: Model, n: Numbers) -> Any:
    return net.params, optimizer(n).init(net.params), jnp.zeros((), int), jnp.zeros(())


def _step(apply: Any, dropout: Any, tx: Any, n: Numbers, state: Any, batch: jax.Array) -> Any:
    params, opt_state, count, _ = state

    def loss(params: Any) -> jax.Array:
        keys = iter(jax.random.split(jax.random.key(count), 2 * DEPTH))
        logits = apply(params, batch[:, :-1], lambda x: dropout(n.dropout, x, next(keys)))
        labels = optax.smooth_labels(jax.nn.one_hot(batch[:, 1:], VOCABULARY), n.smoothing)
        return optax.softmax_cross_entropy(logits, labels).mean()

    value, grads = jax.value_and_grad(loss)(params)
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, count + 1, value


def step(net: Model, n: Numbers) -> Callable[[Any, jax.Array], Any]:
    """`(state, batch) -> state`, un-jitted, with the library's dropout and Optax's schedule."""
    return functools.partial(_step, net.apply, net.dropout, optimizer(n), n)


def step_on_numbers(apply: Any, n: Numbers, state: Any, batch: jax.Array) -> Any:
    """The same for traced numbers, which those two do not take. An expert writes them again."""

    def dropout(rate: float, x: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)

    def schedule(count: Any) -> jax.Array:
        done = jnp.minimum((count - n.warm_up) / (n.total - n.warm_up), 1)
        decayed = (1 + jnp.cos(jnp.pi * done)) / 2
        return n.peak * jnp.where(count < n.warm_up, count / n.warm_up, decayed)

    tx = optax.adamw(schedule, b1=n.b1, weight_decay=n.weight_decay)
    return _step(apply, dropout, tx, n, state, batch)
