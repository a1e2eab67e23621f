import dataclasses
import logging
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import safetrain
from safetrain._compile.report import lines
from safetrain._compile.table import Table
from tests.optional_nnx import needs_nnx, nnx
from tests.probes import installed, python

X = np.ones(40, "f")
ones = lambda *shape: np.ones(shape, "f")


@pytest.fixture(autouse=True)
def _new_report(monkeypatch):
    monkeypatch.setattr(lines, "_records", Table(4096))
    safetrain.clear_cache()


def report_of(make, values=range(21, 29)):
    with installed():
        call = make()
        for n in values:
            call(n)
        return " ".join(safetrain.report().split())


def scan(x, length=None):
    return jax.lax.scan(lambda c, _: (c * 0.9, None), x, length=length)[0]


SCAN = f"`scan` at {__file__}:{scan.__code__.co_firstlineno + 1}"


@dataclasses.dataclass(frozen=True)
class Config:
    rate: float
    width: int


def shape():
    f = jax.jit(lambda rate, batch: rate * batch["tokens"].sum())
    return lambda n: f(n, {"tokens": ones(2, n)})


def kept_batches():
    f, kept = jax.jit(lambda x: 2 * x), []
    return lambda n: kept.append(f(jax.device_put(ones(n))))


def two_statics():
    f = jax.jit(lambda x, step, count: x[:count], static_argnums=(1, 2))
    return lambda n: f(X, 100 * n, n)


def stacked():
    return lambda n: jax.jit(lambda x: jax.lax.concatenate([x] * n, 0))(X)


def dtype():
    kinds = "f", "e", "i", "I", "h", "H", "b", "B"
    return lambda n: jax.jit(lambda x: x)(np.ones(3, kinds[n - 21]))


def tree():
    f = jax.jit(lambda totals: totals)
    return lambda n: f({f"epoch {n}": 1.0} | dict.fromkeys(map(str, range(n)), 1.0))


def static():
    f = jax.jit(lambda x, config: jnp.full(config.width, x) * config.rate, static_argnums=1)
    return lambda n: f(1.0, Config(0.5, n))


def length():
    return lambda n: jax.jit(lambda x: scan(x, n) * (1 + 1 / n))(1.0)


def unjitted_length():
    return lambda n: jax.grad(lambda x: scan(scan(x, n).sum(), n))(X)


def captured_shape():
    return lambda n: jax.jit(lambda x: jnp.tanh(ones(n) * x))(1.0)


def exponent():
    return lambda n: jax.jit(lambda x: x**n)(0.5)


def unrolled():
    return lambda n: jax.jit(lambda x: sum([x] * n))(0.5)


def kept_number():
    return lambda n: jax.jit(lambda x: jnp.floor(x * 0.3 * (n / 7)) * (1 + 1 / n))(X)


def unshared():
    return lambda n: jax.jit(jax.custom_batching.sequential_vmap(lambda x: x * 2))(1.0)


def cleared():
    return lambda n: (jax.clear_caches(), jax.jit(lambda x: x * 2)(1.0))


def unjitted_operation():
    return lambda n: jnp.expm1(ones(3, n))


def lowered():
    return lambda n: jax.jit(lambda x: x * 2).lower(1.0).compile()


# What the report says, and the one remedy among `REMEDIES` that it gives.
REMEDIES = "pad_to_bucket", "one dtype", "same keys", "as an array", "Jit the function", "budget"
CAUSES = {
    shape: ("shape of `batch['tokens']` went from float32[2, 27] to float32[2, 28]", REMEDIES[0]),
    kept_batches: ("shape of `x` went from float32[27] to float32[28]", "pad_to_bucket"),
    two_statics: ("`step` went from 2700 to 2800, `count` went from 27 to 28, and the", None),
    stacked: ("operands of `concatenate` at", None),
    dtype: ("dtype of `x` went from int8 to uint8", "one dtype"),
    tree: ("`totals` went from 28 leaves to 29 leaves", "same keys"),
    static: ("`config.width` went from 27 to 28, and the shape of", None),
    length: (f"The length of {SCAN} went from 27 to 28", "pad_to_bucket"),
    unjitted_length: (f"The length of {SCAN} went from 27 to 28", "pad_to_bucket"),
    captured_shape: ("went from float32[27] to float32[28]", "pad_to_bucket"),
    exponent: ("The exponent of `integer_pow` at", "as an array"),
    unrolled: ("Its operations went from", None),
    kept_number: ("went from 3.857143 to 4.0", "as an array"),
    unshared: ("cannot be shared", "Jit the function"),
    cleared: ("had been freed in between", "budget"),
    unjitted_operation: ("went from float32[3, 27] to float32[3, 28]", "pad_to_bucket"),
    lowered: ("outside safetrain's cache", None),
}
QUICK = shape, length, kept_number, unjitted_operation


@pytest.mark.parametrize(
    "make",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.full) for each in CAUSES],
)
def test_it_says_what_changed_and_gives_only_a_remedy_that_fits(make):
    text, (cause, remedy) = report_of(make), CAUSES[make]
    assert len(re.findall(r"test_report.py:\d+: \d+ compiles", text)) == 1 + (
        make is unjitted_length
    )
    assert cause in text and [each for each in REMEDIES if each in text] == [remedy] * bool(remedy)
    assert "each call is traced" not in text


def test_the_same_is_logged_as_it_happens(caplog):
    with caplog.at_level(logging.DEBUG, "safetrain"):
        report_of(length, [7, 8])
    assert f"compiles <lambda> again. The length of {SCAN} went from 7 to 8." in caplog.text


def weights():
    kept = []
    return lambda n: kept.append(jnp.log1p(jnp.full((n, 5), 0.5)).T)


def layers():
    return lambda n: jnp.cbrt(ones(2, 60 - n, 60 - n, n))


def first_pass():
    return lambda n: n < 27 and jnp.arcsinh(ones(2, 100 * n))


def few_lengths():
    f = jax.jit(lambda x: x.max())
    return lambda n: [f(ones(length)) for length in range(21, 27)]


def jitted_layers():
    layers = [jax.jit(lambda x: x * 0.9) for _ in range(12)]
    return lambda n: [layer(1.0) for layer in layers]


def buckets():
    f = jax.jit(lambda x: x.sum())
    return lambda n: f(ones(2 ** (n - 18)))


def sweep():
    def trial(n):
        step = jax.jit(lambda x: x * (1 + 1 / n))
        for _ in range(2):
            step(1.0)

    return trial


def nnx_sweep():
    step = nnx.jit(lambda model, x: model(x))

    def trial(n):
        model = nnx.Sequential(lambda x: x * (1 + 1 / n))
        for _ in range(2):
            step(model, 1.0)

    return trial


def unjitted_loop():
    return lambda n: scan(1.0, 3)


@pytest.mark.parametrize(
    "make",
    [
        weights,
        layers,
        first_pass,
        few_lengths,
        jitted_layers,
        buckets,
        sweep,
        pytest.param(nnx_sweep, marks=needs_nnx),
        unjitted_loop,
    ],
)
def test_no_false_alarm(make):
    assert report_of(make, range(21, 33)).endswith("No line compiles again and again.")


def counter():
    @eqx.filter_jit
    def advance(weights, count):
        return weights * 0.9, count + 1

    return lambda n: advance(X, n)


def static_field():
    class Counting(eqx.Module):
        weights: jax.Array
        count: int = eqx.field(static=True)

    advance = jax.jit(lambda model: model.weights * 0.9)
    return lambda n: advance(Counting(X, n))


def static_lambda():
    apply = jax.jit(lambda x, activation: activation(x), static_argnums=1)
    return lambda n: apply(X, lambda x: x * 0.9)


def new_function():
    return lambda n: jax.jit(lambda x: x * 0.9)(X)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (counter, r"traces of advance .* went from 31 to 32\. It is static.* as an array"),
        (static_field, r"A static field of `model` went from 31 to 32\."),
        (static_lambda, "`activation` is another function"),
        (new_function, "It is a new function each time"),
    ],
)
def test_a_function_that_is_traced_on_every_call_is_named(make, cause):
    text = report_of(make, range(21, 33))
    assert "No line compiles" in text and re.search(f"each call is traced: .*{cause}", text), text


def test_cache_info_counts_hits_and_compiles():
    for n in (1, 1, 1, 2):
        f = safetrain.jit(lambda x: x + 1)
        f(ones(n)), f(ones(n))
    info = safetrain.cache_info()
    safetrain.clear_cache()
    assert (info.hits, info.compiles, safetrain.cache_info().compiles) == (2, 2, 0)


SCRIPT = """\
import jax, numpy as np, optax, safetrain
compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and compiles.append(1))
x = jax.numpy.ones(3)
total = jax.jit(lambda batch: batch.sum())
same = lambda c, x: (c + x, c)
optimizers = optax.radam(0.1), optax.apply_if_finite(optax.sgd(0.1), 1)
states = [tx.init(x) for tx in optimizers]
for n in range(1, 9):
    jax.jit(lambda x: x + 1)(x)
    jax.lax.scan(lambda c, x: (c * x, c), 0.0, x)
    jax.lax.scan(same, 0.0, x)
    states = [tx.update(x, state)[1] for tx, state in zip(optimizers, states)]
    total(np.ones(n, "f"))  # shapes
    jax.vmap(lambda x: jax.lax.scan(lambda c, _: (c * x, c), x, length=2))(x)
print(len(compiles))
print(safetrain.report())
"""


@pytest.mark.full
def test_the_flag_prints_it_with_what_was_saved_and_made(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done, plain = python("-m", "safetrain", "--report", script), python(script)
    count, text = done.stdout.split("\n", 1)
    saved, made = map(int, re.search(r"about (\d+) compiles, and (\d+)", text).groups())
    assert done.stderr == text and made == int(count)
    assert 5 * 7 - 1 <= saved <= 5 * 7 < int(plain.stdout.split()[0]) - made
    assert text.count("train.py:") == 1 and "train.py:15: 8 compiles" in text and "# shapes" in text
    assert "Without safetrain.install()" in plain.stdout


@pytest.mark.full
def test_it_is_printed_however_the_program_ends():
    done = python("-m", "safetrain", "--report", "-c", "import jax; exit(4)", check=False)
    assert done.returncode == 4 and "No line compiles again and again." in done.stderr


@pytest.mark.full
def test_a_driver_that_never_imports_jax_is_told_only_that():
    done = python("-m", "safetrain", "--report", "-c", "import concurrent.futures.thread")
    assert done.stderr == "This process has not imported JAX, so safetrain has nothing to report.\n"
