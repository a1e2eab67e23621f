"""Programs with callbacks are shared, and each call reaches the callbacks of its own function."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import safetrain
from safetrain._compile import callbacks
from tests.compile.test_sharing import X, in_scan
from tests.probes import assert_same, compiles, live_programs, no_compiles

pytestmark = pytest.mark.usefixtures("empty_cache")
LIKE_X = jax.ShapeDtypeStruct(X.shape, X.dtype)


def logging_to(log, **options):
    def fn(x):
        jax.debug.callback(lambda v: log.append(v.tolist()), x, **options)
        return x + 1

    return fn


def answering(call, log, **options):
    def answer(v):
        log.append(v.tolist())
        return np.asarray(v) * len(log)

    return lambda x: call(answer, LIKE_X, x, **options)


def two_in_order(log):
    def fn(x):
        for name in "ab":
            jax.debug.callback(lambda name=name: log.append(name), ordered=True)
        return x

    return fn


CALLBACKS = {
    "debug": logging_to,
    "ordered": two_in_order,
    "pure": lambda log: answering(jax.pure_callback, log),
    "io": lambda log: answering(io_callback, log),
    "ordered io": lambda log: answering(io_callback, log, ordered=True),
    "in a scan": lambda log: in_scan(logging_to(log, ordered=True)),
    "in an inner jit, twice": lambda log: lambda x: (f := jax.jit(two_in_order(log)))(f(x)),
    "in a branch": lambda log: lambda x: jax.lax.cond(x[0] > 0, logging_to(log), jnp.sin, x),
    "vmapped": lambda log: jax.vmap(logging_to(log, ordered=True)),
    "in a gradient": lambda log: jax.grad(lambda x: logging_to(log)(x * x).sum()),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_each_function_reaches_its_own_callbacks(name):
    def run(jit):
        logs = [], [], []
        functions = [jit(CALLBACKS[name](log)) for log in logs]
        with compiles() as names:
            results = [np.array(functions[i](np.array(X) + i)) for i in (0, 1, 2, 0, 2, 2)]
        jax.effects_barrier()
        return results, logs, len(names)

    ours, theirs = run(safetrain.jit), run(jax.jit)
    assert_same(ours[0], theirs[0])
    assert ours[1] == theirs[1] and all(ours[1])
    assert (ours[2], theirs[2]) == (1, 3)


def test_prints_keep_their_own_text_and_numbers(capsys):
    for i, (text, n) in enumerate([("a", 2.0), ("a", 3.0), ("a", 4.0), ("b", 4.0)]):
        with compiles() as names:
            safetrain.jit(lambda x: jax.debug.print(text + " {}", x * n))(1.0)
        assert i != 2 or not names
        jax.effects_barrier()
    assert capsys.readouterr().out.split("\n") == ["a 2.0", "a 3.0", "a 4.0", "b 4.0", ""]


def test_equinox_raises_each_functions_own_error():
    make = lambda message: safetrain.jit(lambda x: eqx.error_if(x, x[0] > 1, message))
    make("first")(X)
    bad = X + 1
    with no_compiles():
        assert_same(make("second")(X), X)
        with pytest.raises(Exception, match="third"):
            make("third")(bad).block_until_ready()


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: jax.jit(lambda x: f(x))])
def test_under_a_transformation(transform):
    logs = [], []
    for log in logs:
        f = safetrain.jit(logging_to(log))
        f(X), transform(f)(X[None]), f.lower(X).compile()(X)
    jax.effects_barrier()
    assert [len(log) for log in logs] == [3, 3]


def test_callbacks_outlive_a_dropped_function_until_its_run_ends_and_no_longer():
    class Log(list):
        pass

    def slowly(x):
        return jax.lax.fori_loop(0, 300, lambda i, x: jnp.tanh(x @ x), x)[0]

    x, seen = jnp.ones((128, 128)), []
    for _ in range(3):
        log = Log()
        safetrain.jit(lambda x, log=log: logging_to(log)(slowly(x)))(x)
        gc.collect()
        jax.effects_barrier()
        assert len(log) == 1
        seen.append(weakref.ref(log))
    del log
    callbacks._waiter.submit(int).result()
    gc.collect(), gc.collect()
    assert [ref() for ref in seen[1:]] == [None, None]


def test_threads_reach_their_own_callbacks():
    def work(n):
        log = []
        f = safetrain.jit(answering(jax.pure_callback, log))
        barrier.wait()
        for _ in range(5):
            f(np.full(4, n, "f")).block_until_ready()
        return log

    barrier = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [[[n] * 4] * 5 for n in range(8)]


def test_a_loop_with_a_callback_compiles_once():
    def run(i):
        log = []
        body = lambda c, _: (logging_to(log, ordered=True)(c) + shift, None)
        shift = np.full(4, i, "f")
        safetrain.lax.scan(body, X, length=2)
        jax.effects_barrier()
        return [values[0] for values in log]

    run(0)
    with no_compiles():
        assert [run(1), run(2)] == [[1, 3], [1, 4]]


@pytest.mark.full
@pytest.mark.parametrize(("lax", "kept"), [(safetrain.lax, 0), (jax.lax, 5)])
def test_a_loop_that_cannot_be_shared_goes_with_its_body(lax, kept):
    def run():
        f = jax.custom_batching.custom_vmap(jnp.sin)
        f.def_vmap(lambda size, batched, x: (x, True))
        lax.scan(lambda c, _: (f(c), None), X, length=2)

    counts = []
    for _ in range(6):
        run()
        gc.collect()
        counts.append(live_programs())
    assert counts[-1] - counts[0] == kept
