import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import safetrain
from tests.compile.test_jit import Box, counting
from tests.probes import assert_same, compiles, no_compiles

X, W = jnp.arange(4.0), jnp.ones(4) * 3
RULE = jax.custom_vjp(jnp.sin)
RULE.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (g,))

CALLS = {
    "plain": (lambda x: x * 7, {}, lambda: (np.ones(4, "f"),)),
    "captured": (lambda x: jax.nn.relu(x * W), {"donate_argnums": 0}, lambda: (X + 0,)),
    "rule": (RULE, {}, lambda: (jax.device_put(X, jax.devices("cpu")[1]),)),
    "nodes": (
        lambda b, n: Box(b.value * W * n, "out"),
        {"static_argnums": 1},
        lambda: (Box(X, 0), 2),
    ),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "order", [*itertools.permutations(["call", "lower", "compile"])], ids="-".join
)
def test_one_trace_and_one_compile_in_any_order(name, order):
    fn, options, make = CALLS[name]
    expected, inputs = jax.jit(fn, **options)(*make()), [make() for _ in range(4)]
    safetrain.clear_cache()
    (f, traces), results, lowered = counting(fn, **options), [], None
    with compiles() as names:
        for step in order:
            args = inputs.pop()
            if step == "call":
                results.append(f(*args))
            elif step == "lower":
                lowered = f.trace(*args).lower()
            else:
                results.append((lowered or f.lower(*args)).compile()(args[0]))
        f.eval_shape(*inputs[0]), jax.eval_shape(lambda x: f(x, *inputs[0][1:]), inputs[0][0])
        results.append(f(*inputs[0]))
    assert (len(traces), len(names)) == (1, 1)
    assert_same(results, [expected] * 3)


def test_what_is_compiled_after_a_call_is_jaxs_in_every_way():
    fn = lambda box, unused: {"y": box.value * W}
    f, args = safetrain.jit(fn), (Box(X, "a"), 1.0)
    theirs = jax.jit(fn).lower(*args).compile()
    f(*args)
    with no_compiles():
        ours = f.lower(*args).compile()
        assert isinstance(ours, jax.stages.Compiled)
        for name in ("args_info", "in_tree", "in_avals", "input_shardings", "output_shardings"):
            assert getattr(ours, name) == getattr(theirs, name), name
        assert ours.cost_analysis()["flops"] == theirs.cost_analysis()["flops"]
        assert ours.memory_analysis().output_size_in_bytes == X.nbytes
        assert "multiply" in ours.as_text()
    with pytest.raises(TypeError, match=r"'box.value' compiled with float32\[4\]"):
        ours(Box(X[:2], "a"), 1.0)
    with pytest.raises(TypeError, match="does not match the input pytree"):
        ours(Box(X, "b"), 1.0)
    stored = serialize_executable.serialize(ours)
    loaded = serialize_executable.deserialize_and_load(*stored, execution_devices=list(X.devices()))
    assert_same(loaded(*args), theirs(*args))


def test_counting_flops_in_each_trial_compiles_nothing():
    def trial():
        f = safetrain.jit(lambda x: x * W + 5)
        return f.lower(X).cost_analysis(), f(X)

    trial()
    with no_compiles():
        trial()
