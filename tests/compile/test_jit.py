import dataclasses
import functools
import weakref

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import safetrain
from tests.probes import assert_same, gc_off, live_bytes, no_compiles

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
