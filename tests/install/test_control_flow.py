"""Under `install`, un-jitted control flow and powers compile once, by whichever route they come."""

import contextlib
import gc
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse import linalg

from safetrain._compile.powers import POWERS
from tests.differential.harness import INSTALLED, assert_agree
from tests.differential.test_table import DEVICES
from tests.probes import assert_same, compiles, installed, live_bytes, live_programs, no_compiles

X = jnp.array([0.3, 0.7, 1.1])


def solving(solver):
    return lambda x: solver(jnp.diag(2 + x * x) + 0.1, jnp.sin(x), maxiter=6)[0]


# Each takes three numbers to three numbers, and makes new closures on every call.
LOOPS = {
    "scan": lambda x: jax.lax.scan(lambda h, y: (jnp.tanh(h * y + x), None), x, x)[0],
    "while_loop": lambda x: jax.lax.while_loop(lambda h: h.sum() < 9, lambda h: h + x * x, x),
    "cond": lambda x: jax.lax.cond(X[0] > 0.2, lambda: jnp.sin(x), lambda: x * x),
    "cg": solving(linalg.cg),
    "bicgstab": solving(linalg.bicgstab),
}
TRANSFORMATIONS = {
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x + 1,))[1],
    "vjp": lambda f: lambda x: jax.vjp(f, x)[1](x + 1)[0],
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])).mean(0),
    "checkpoint": lambda f: jax.checkpoint(lambda x: f(x)),
}
QUICK = {("scan", "checkpoint", "grad"), ("cg",), ("cond", "vmap"), ("while_loop", "jvp")}
COMPOSITIONS = [
    pytest.param(names, id=" in ".join(names), marks=[] if names in QUICK else pytest.mark.full)
    for depth in range(3)
    for names in itertools.product(LOOPS, *[TRANSFORMATIONS] * depth)
]


def composed(loop, *transformations):
    f = LOOPS[loop]
    for name in transformations:
        f = TRANSFORMATIONS[name](f)
    return f


@pytest.mark.parametrize("names", COMPOSITIONS)
def test_every_composition_gives_upstreams_result_and_compiles_once(names):
    if names[0] == "while_loop" and {"grad", "vjp"} & {*names}:
        for side in (contextlib.nullcontext, installed):
            with side(), pytest.raises(ValueError, match="Reverse-mode differentiation"):
                composed(*names)(X)
        return
    inputs = X + 0.1, X - 0.1
    with installed():
        for _ in range(2):  # A program that the cache has seen twice stays.
            composed(*names)(X)
        with no_compiles():
            ours = [composed(*names)(x) for x in inputs]
    with compiles() as upstream:
        theirs = composed(*names)(inputs[0])
    assert upstream
    assert_same(ours[0], theirs, rtol=1e-4, atol=1e-5)
    assert not np.allclose(*ours)


@pytest.mark.parametrize("loop", ["scan", "cond"])
def test_an_array_that_a_backward_rule_closes_over_is_an_argument(loop):
    def gradient(mask):
        masked = jax.custom_vjp(lambda x: x)
        masked.defvjp(lambda x: (x, None), lambda _, grads: (jax.lax.mul(grads, mask),))
        f = {
            "scan": lambda x: jax.lax.scan(lambda h, _: (masked(h), None), x, length=2)[0],
            "cond": lambda x: jax.lax.cond(True, masked, lambda x: masked(-x), x),
        }[loop]
        return jax.grad(lambda x: f(x).sum())(X)

    masks = [X + n for n in range(3)]
    with installed():
        ours = [gradient(mask) for mask in masks[:2]]
        with no_compiles():
            ours.append(gradient(masks[2]))
    assert_same(ours, [gradient(mask) for mask in masks])


def test_errors_have_upstreams_types():
    def checked(x):
        return np.float32({1: 1}[int(x)])

    def program(lib, see):
        for x in (1.0, 2.0):
            step = lambda c, x: (jax.pure_callback(checked, X[0], x), None)
            see(lambda: jax.block_until_ready(jax.lax.scan(step, X[0], jnp.full(2, x))))
        see(lambda: jax.lax.integer_pow(1.5, 5.5))
        see(lambda: jax.lax.integer_pow(True, 5))

    assert_agree(program, INSTALLED, errors=3)


def test_nothing_is_kept_where_upstream_keeps_programs():
    def growth():
        for rounds in (2, 2):
            before = np.array([live_programs(), live_bytes()])
            for _ in range(rounds):
                composed("scan", "checkpoint", "grad")(X)
            gc.collect()
        return ([live_programs(), live_bytes()] - before).tolist()

    with installed():
        assert growth() == [0, 0]
    assert growth()[0] >= 2


def test_uninstall_restores_the_primitives_and_no_name_of_lax_is_rebound():
    primitives = vars(jax.extend.core.primitives).values()
    impls = lambda: {p.name: vars(p).get("impl") for p in primitives if hasattr(p, "def_impl")}
    names = lambda: (jax.lax.scan, jax.lax.cond, jax.grad, jax.vjp, jax.jvp)
    before = impls(), names()
    with installed():
        changed = {name for name, impl in impls().items() if impl is not before[0][name]}
        assert changed == {"scan", "while", "cond", "integer_pow"} and names() == before[1]
    assert (impls(), names()) == before


def test_operations_under_grad_run_under_no_interpreter_of_ours():
    traces = []

    def look(x):
        traces.extend([trace := jax.extend.core.find_top_trace(()), trace.parent_trace])
        return x

    with installed():
        jax.grad(look)(1.0)
    assert all(type(trace).__module__.startswith("jax.") for trace in traces)


CONTEXTS = {
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "disable_jit": jax.disable_jit,
    "compile_time": jax.ensure_compile_time_eval,
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "checks": lambda: jax.enable_checks(True),
    "leaks": jax.checking_leaks,
    "key_reuse": lambda: jax.debug_key_reuse(True),
    "x64": lambda: jax.enable_x64(True),
    "strict_types": lambda: jax.numpy_dtype_promotion("strict"),
    "device": lambda: jax.default_device(DEVICES[1]),
    "mesh": lambda: jax.set_mesh(jax.make_mesh((2,), ("x",), devices=DEVICES[:2])),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[] if n in ("debug_nans", "transfer_guard") else pytest.mark.full)
        for n in CONTEXTS
    ],
)
def test_jaxs_contexts_mean_what_they_do_upstream(name):
    def program(lib, see):
        values = [(X[0], X, jax.random.key(0)), (X[0] * 1e30, -X, jax.random.key(1))]
        inputs = [(*each, jax.device_put(each[1], DEVICES[1])) for each in values]
        with CONTEXTS[name]():
            for rate, (scalar, x, key, moved) in zip((0.5, 0.25, 0.75), inputs * 2, strict=False):
                step = lambda c, y: (c * rate + jnp.log(y), c)
                draw = lambda key, _: (jax.random.split(key)[0], None)
                calls = [
                    lambda: jax.lax.scan(step, scalar, x),
                    lambda: jax.lax.scan(lambda c, y: (c, y * rate), None, moved),
                    lambda: jax.lax.scan(lambda *_: (None, rate), None, length=2),
                    lambda: jax.lax.scan(draw, jax.random.clone(key), length=2),
                    lambda: [scalar**2, scalar**7, x**-9, moved**6],
                ]
                for call in calls:
                    outcome = _outcome(call)
                    with jax.transfer_guard("allow"):
                        see(outcome)

    assert_agree(program, INSTALLED)


def _outcome(call):
    """Make the call now, and return a function that gives its result or raises its error."""
    try:
        result = call()
    except Exception as error:
        kept = error

        def fail():
            raise kept

        return fail
    return lambda: result


def test_a_nan_is_reported_in_jaxs_words():
    with installed(), jax.debug_nans(True), pytest.raises(FloatingPointError, match="in scan"):
        jax.lax.scan(lambda c, x: (jnp.log(-x), None), 0.0, X)


def test_a_loop_writes_to_a_ref_and_calls_back():
    def program(lib, see):
        for scale in (1.0, 2.0):
            ref, seen = jax.new_ref(jnp.zeros(3)), []

            def step(i, _):
                ref[i] = X[i] * scale
                jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)

            jax.lax.fori_loop(0, 3, step, None)
            jax.effects_barrier()
            see(lambda: (ref[...], seen))

    assert_agree(program, INSTALLED, errors=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_powers_of_a_step_count_have_upstreams_bits_and_compile_once(dtype):
    bases = [jnp.array(x).astype(dtype) for x in (0.99, [-1.01, 3, np.inf, -0.0])]
    counts = [jnp.int32(n) for n in (6, 17, 301)]
    powers = lambda counts: [base**n for base in bases for n in counts]
    with installed():
        powers([jnp.int32(5)])
        with no_compiles():
            ours = powers(counts)
    chex.assert_trees_all_equal(ours, powers(counts), strict=True)


def test_a_constant_exponent_earns_jaxs_own_program_and_a_step_count_does_not(monkeypatch):
    monkeypatch.setattr(POWERS, "left_to_jax", set())
    small, large = jnp.full(11, 0.999), jnp.full(500_001, 0.999)
    with installed():
        small**50
        with no_compiles():
            for count in [*range(51, 91)] * 30:
                small**count
        with compiles() as names:
            results = [small**49 for _ in range(1100)], large**48
    assert names == ["jit(integer_pow)"] * 2
    chex.assert_trees_all_equal(results[0][0], results[0][-1])
