"""Expressions that XLA simplifies around a literal, at the third value of a sweep."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.spec import Case, Size, Target, Workload
from benchmarks.workloads import loops, mlp

Form = Callable[[jax.Array, jax.Array, Any], jax.Array]


def _switched(x: jax.Array, n: jax.Array, w: float) -> jax.Array:
    return jnp.where(jnp.asarray(w) > 0, jnp.tanh(x @ x.T @ x) * w, x)


def _poisson(x: jax.Array, n: jax.Array, rate: float) -> jax.Array:
    return jax.random.poisson(jax.random.key(n[0, 0]), rate, x[:32].shape)


def _window(x: jax.Array, n: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_slice(x, (start, start), (len(x) - 8, len(x) - 8)) * 2


# Each form of floats `x`, integers `n` and a number, and the three values of its sweep.
_FORMS: dict[str, tuple[Form, tuple[float, ...]]] = {
    "abs(x) ** 2.0": (lambda x, n, p: abs(x) ** p, (1.5, 0.3, 2.0)),
    "abs(x) ** 1.0": (lambda x, n, p: abs(x) ** p, (1.5, 0.3, 1.0)),
    "abs(x) ** 0.5": (lambda x, n, p: abs(x) ** p, (1.5, 0.3, 0.5)),
    "abs(x) ** 0.7": (lambda x, n, p: abs(x) ** p, (1.5, 0.3, 0.7)),
    "2.0 ** x": (lambda x, n, base: base**x, (1.5, 0.3, 2.0)),
    "x / 7.0": (lambda x, n, k: x / k, (1.5, 0.3, 7.0)),
    "x % 1.0": (lambda x, n, k: x % k, (1.5, 0.3, 1.0)),
    "n // 8": (lambda x, n, k: n // k, (3, 5, 8)),
    "poisson(key, 1.0)": (_poisson, (1.5, 0.3, 1.0)),
    "poisson(key, 4.0)": (_poisson, (1.5, 0.3, 4.0)),
    "dynamic_slice": (_window, (3, 5, 7)),
    "where(0.0 > 0, costly, x)": (_switched, (1.5, 0.3, 0.0)),
    "0 * sort(n)": (lambda x, n, k: k * jnp.sort(n), (3, 5, 0)),
}
CASE = Case(
    "A number that XLA simplifies around, after a sweep over others",
    {"well": "jax.jit, with literals", "safetrain": "safetrain.jit, after two other values"},
    unit="call",
    settings=tuple(_FORMS),
    columns=("time",),
    plot=("time",),
    repeats=5,
    targets=tuple(
        Target(f"{name}: at most 1.15x jax.jit's time", "time", 1.15, "well", name)
        for name in _FORMS
    ),
)


def build(variant: str, size: Size, setting: str) -> Workload:
    form, numbers = _FORMS[setting]
    rows = size.pick(32, 512, 4096)
    x = mlp.on_device(mlp.normal(rows, 2 * rows))
    n = (abs(x) * 1000).astype(int)
    # Each result overwrites the last, since allocating one varies more than computing it does.
    result = jnp.zeros_like(jax.eval_shape(lambda x, n: form(x, n, numbers[0]), x, n))
    jit = functools.partial(loops.jit_for(variant), donate_argnums=0, keep_unused=True)
    for number in numbers:
        jitted = jit(lambda last, x, n, number=number: form(x, n, number))
        result = jitted(result, x, n)

    def call(i: int) -> jax.Array:
        nonlocal result
        result = jitted(result, x, n)
        return result

    # A slower use keeps its shared program for its first calls. The warm-up outlasts those.
    return Workload(call, None, check_early=True, warm_up=100)
