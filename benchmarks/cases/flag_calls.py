"""What `python -m safetrain` costs jitted calls so small that dispatch is most of them."""

import functools
from typing import Any

import jax

from benchmarks.spec import Case, Size, Target, Unavailable, Workload, safetrain
from benchmarks.workloads import mlp

_STATIC, _EQUINOX, _LINEN = _SETTINGS = "x * n, with n static", "eqx.filter_jit", "Linen's apply"
CASE = Case(
    "Small jitted calls: one product, and two MLPs",
    {
        "well": "python",
        "floor": "floor: python, behind a Python wrapper that does nothing",
        "safetrain": "python -m safetrain",
    },
    unit="call",
    settings=_SETTINGS,
    columns=("time", "first"),
    plot=("time", "first"),
    only={"floor": (_STATIC,)},
    unchecked=("floor",),
    targets=(
        Target("A static argument: at most 1.05x a call", "time", 1.05, "well", _STATIC),
        Target("eqx.filter_jit: at most 1.05x a call", "time", 1.05, "well", _EQUINOX),
        Target("Equinox MLP: at most 1.1x a first call", "first", 1.1, "well", _EQUINOX),
        Target("Linen MLP: at most 1.1x a first call", "first", 1.1, "well", _LINEN),
    ),
    repeats=7,
)


class _Wrapper:
    def __init__(self, fn: Any) -> None:
        self._fn = fn

    def __call__(self, *args: object) -> Any:
        return self._fn(*args)


def build(variant: str, size: Size, setting: str) -> Workload:
    if variant == "safetrain":
        safetrain.install()  # What the flag does before it starts the program.
    x = mlp.on_device(mlp.normal(16))
    model: Any
    if setting == _STATIC:
        times = jax.jit(lambda x, n: x * n, static_argnums=1)
        call = functools.partial(_Wrapper(times) if variant == "floor" else times, x, 3)
    elif setting == _EQUINOX:
        try:
            import equinox
        except ImportError:
            raise Unavailable("equinox is not installed: add the `libraries` extra") from None
        model = equinox.nn.MLP(16, 10, 64, 2, key=jax.random.key(0))
        call = functools.partial(equinox.filter_jit(lambda model, x: model(x)), model, x)
    else:
        import flax.linen as nn

        model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(10)])
        call = functools.partial(jax.jit(model.apply), model.init(jax.random.key(0), x), x)
    jax.block_until_ready(call.args)
    return Workload(lambda i: call(), size.pick(200, 4000 if setting == _EQUINOX else 50_000))
