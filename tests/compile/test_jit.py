import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import pickle
import traceback
import weakref

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import safetrain
from tests.probes import assert_same, gc_off, live_bytes, no_compiles, python

X = jnp.arange(4.0)


@flax.struct.dataclass
class Box:
    value: jax.Array
    label: object = flax.struct.field(pytree_node=False)


def counting(fn, **options):
    traces = []

    @functools.wraps(fn)
    def counted(*args, **kwargs):
        traces.append(1)
        return fn(*args, **kwargs)

    return safetrain.jit(counted, **options), traces


def test_each_signature_is_traced_once():
    f, traces = counting(lambda x, y=1: {"sum": x + y})
    calls = [(X,), (X[:2],), (X.astype(int),), (1.0,), (np.ones(4, "f"), 2)]
    for _ in range(3):
        for args in calls:
            assert_same(f(*args), jax.jit(lambda x, y=1: {"sum": x + y})(*args))
        assert_same(f(X, y=X), {"sum": X * 2})
    assert len(traces) == len(calls) + 1


def test_static_arguments_by_number_name_and_value():
    @dataclasses.dataclass(frozen=True)
    class Config:
        scale: float

    f, traces = counting(lambda x, config: x * config.scale, static_argnames="config")
    for _ in range(2):
        assert_same(f(X, Config(2.0)), X * 2)
        assert_same(f(X, Config(3.0)), X * 3)
        assert_same(f(X, config=Config(3.0)), X * 3)
    assert len(traces) == 3
    with pytest.raises(ValueError, match="Non-hashable"):
        f(X, [1])


def test_equal_numbers_of_different_types_are_different_statics():
    f = safetrain.jit(lambda n: jnp.asarray(n), static_argnums=-1)
    assert [f(n).dtype.kind for n in (1, 1.0, True)] == ["i", "f", "b"]


def test_a_static_whose_hash_follows_its_fields():
    class Scale:
        by = 2
        __hash__ = lambda self: hash(self.by)
        __eq__ = lambda self, other: self.by == other.by

    f, scale = safetrain.jit(lambda s, x: s.by * x, static_argnums=0), Scale()
    f(scale, X)
    scale.by = 5
    assert_same(f(scale, X), X * 5)


def test_static_self_is_freed_with_its_arrays():
    class Model:
        def __init__(self):
            self.weights = jnp.ones((1000, 4))

        @safetrain.jit(static_argnums=0)
        def __call__(self, x):
            double = jax.custom_jvp(lambda y: y * 2)
            double.defjvp(lambda p, t: (p[0] * 2, t[0] * len(self.weights)))
            return double(self.weights @ x)

    Model()(X)
    with gc_off(), no_compiles():
        before, model = live_bytes(), Model()
        assert model(X).tolist()[0] == 12
        assert live_bytes() > before
        ref = weakref.ref(model)
        del model
        assert ref() is None
        assert live_bytes() == before


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: Box(x, "a")], ids=["builtin", "custom"])
def test_donation(wrap):
    f = safetrain.jit(
        lambda n, a, b: jax.tree.map(jnp.add, a, b), static_argnums=0, donate_argnums=2
    )
    for by_name in (False, False, True):
        a, b = X + 0, X + 1
        result = f(0, wrap(a), b=wrap(b)) if by_name else f(0, wrap(a), wrap(b))
        assert_same(result, wrap(2 * X + 1))
        assert (a.is_deleted(), b.is_deleted()) == (False, True)


def test_a_captured_array_may_also_be_donated():
    start = X + 1
    f = safetrain.jit(lambda x: x + start, donate_argnums=0)
    assert_same(f(f(start)), 3 * (X + 1))


def test_node_data_reaches_the_result_and_not_the_cache():
    class Label:
        pass

    f = lambda box: Box(box.value + 1, box.label)
    safetrain.jit(f)(Box(X, "first"))
    label = Label()
    with no_compiles():
        assert safetrain.jit(f)(Box(X, label)).label is label


def test_shardings():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    split, whole = jax.NamedSharding(mesh, jax.P("x")), jax.NamedSharding(mesh, jax.P())
    captured = np.ones(4, "f")
    for out in (split, whole):
        f = safetrain.jit(
            lambda n, x: x * n + captured,
            static_argnums=0,
            in_shardings=(split,),
            out_shardings=out,
        )
        assert f(2, X).sharding == out
        assert_same(f(2, X), X * 2 + 1)
    pinned = jax.device_put(X, jax.devices("cpu")[1])
    assert_same(safetrain.jit(lambda x: x + pinned)(jax.device_put(X, split)), X * 2)


def test_stages_and_transformations():
    f = safetrain.jit(lambda x, n: jax.nn.relu(x - 1.5).sum() * n, static_argnums=1)
    assert f.lower(X, 2).compile()(X) == f(X, 2) == 4
    assert f.eval_shape(X, 2).shape == ()
    assert jax.grad(f)(X, 2).tolist() == [0, 0, 2, 2]
    assert jax.vmap(lambda x: f(x, 2))(X).tolist() == [0, 0, 1, 3]
    assert jax.jit(jax.grad(lambda w: safetrain.jit(lambda: (w * X).sum())()))(1.0) == 6


def test_errors_are_jaxs():
    with pytest.raises(ValueError, match="static_argnums"):
        safetrain.jit(lambda x: x, static_argnums=3)
    with pytest.raises(TypeError, match="abstract array"):
        safetrain.jit(lambda x: x)("text")
    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument x"):
        safetrain.jit(lambda x: 1 if x else 0)(1.0)


def test_errors_name_this_functions_arguments_and_not_the_first_to_compile():
    def model(batch):
        return batch["x"] + batch["y"]

    safetrain.jit(lambda other: model(other))({"x": X, "y": X})
    f, far = safetrain.jit(model), [jax.device_put(X, d) for d in jax.devices("cpu")[:2]]
    for _ in range(2):  # Before and after it has a program.
        for bad in ("text", jax.ShapeDtypeStruct((4,), "f")):
            with pytest.raises(TypeError, match=r"batch\['y'\]"):
                f({"x": X, "y": bad})
        with pytest.raises(ValueError, match=r"batch\['x'\] of .*model"):
            f(dict(zip("xy", far, strict=True)))
        f({"x": X, "y": X})


@pytest.mark.parametrize("effect", [lambda: None, lambda: jax.debug.callback(lambda: None)])
def test_debug_nans_shows_the_users_line(effect):
    def model(x, n):
        effect()
        return jnp.log(x - n)

    f = safetrain.jit(model, static_argnums=1)
    for call in (f, f, jax.grad(f)):
        with jax.debug_nans(), pytest.raises(FloatingPointError) as caught:
            call(1.0, 9)
        assert "jnp.log(x - n)" in "".join(traceback.format_tb(caught.tb))


def test_a_failing_callback_is_not_run_again():
    calls = []
    fail = lambda x: calls.append(1) or int("text")
    f = safetrain.jit(lambda x: jax.debug.callback(fail, x) or x)
    for _ in range(2):
        with pytest.raises(Exception, match="invalid literal"):
            jax.block_until_ready(f(X))
    with contextlib.suppress(Exception):
        jax.effects_barrier()
    assert len(calls) == 2


@safetrain.jit
def documented(x: float, scale: int = 2) -> float:
    """Some words."""
    return x * scale


def test_it_keeps_the_functions_attributes_and_adds_none():
    fn = documented.__wrapped__
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__"):
        assert getattr(documented, name) == getattr(fn, name)
    assert inspect.signature(documented) == inspect.signature(fn)
    tagged = lambda x: x
    tagged.tag = 7
    assert safetrain.jit(tagged).tag == 7
    assert not hasattr(jax.grad(documented), "lower")
    assert isinstance(documented, jax.stages.Wrapped)
    assert pickle.loads(pickle.dumps(documented)) is copy.deepcopy(documented) is documented


def test_a_scripts_functions_pickle_by_name_and_cloudpickle_by_value(tmp_path):
    code = """
import sys, pickle, cloudpickle, functools, jax.numpy as jnp, safetrain
weights = jnp.arange(3.0)
@functools.partial(safetrain.jit, static_argnums=iter([1]))
def power(x, n): return x * weights.sum() if n == 0 else x * power(x, n - 1)
power.tag = "kept"
assert pickle.loads(pickle.dumps(power))(2.0, 1) == power(2.0, 1) == 12
open(sys.argv[1], "wb").write(cloudpickle.dumps([power, safetrain.jit(lambda x: x + weights)]))
"""
    python("-c", code, tmp_path / "functions")
    power, add = pickle.loads((tmp_path / "functions").read_bytes())
    assert (power(2.0, 2), power.tag, add(1.0).tolist()) == (24, "kept", [1, 2, 3])


def test_a_small_static_built_for_each_call_is_traced_once():
    class Config:
        def __init__(self):
            self.scale = 2

        __hash__ = lambda self: self.scale
        __eq__ = lambda self, other: self.scale == other.scale

    f, traces = counting(lambda x, config: x * config.scale, static_argnums=1)
    assert_same([f(X, Config()), f(X, Config())], [X * 2] * 2)
    assert len(traces) == 1


def test_debugging_modes():
    f = safetrain.jit(lambda x: jnp.log(x))
    f(X)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        f(X - 9)
    with jax.disable_jit():
        assert safetrain.jit(lambda x: float(x))(X[1]) == 1.0


def test_refs():
    ref = jax.new_ref(X)

    @safetrain.jit
    def bump():
        ref[...] += 1

    bump()
    bump()
    assert_same(ref[...], X + 2)


@pytest.mark.parametrize("local_tuple", [False, True])
def test_an_optional_argument_in_a_call_that_only_jax_can_run(local_tuple):
    scale = jax.new_ref(X)

    def total(triple, mask):
        return sum(triple) * scale[...] * (1 if mask is None else mask)

    # A named tuple's class can die, so JAX is shown stand-ins for the second call's arguments.
    second = collections.namedtuple("Triple", "a b c")(X, X, X) if local_tuple else (X, X, X)
    ours, theirs = safetrain.jit(total), jax.jit(total)
    for args in [((X, X, X), X), (second, None)] * 2:
        assert_same(ours(*args), theirs(*args))
