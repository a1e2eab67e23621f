"""Ordinary programs, each run on upstream and on ours. Add one for each new fast path or cache."""

import collections
import contextlib
import dataclasses
import functools
import types

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from tests.differential.harness import OURS, assert_agree
from tests.optional_nnx import nnx

PROGRAMS = []
DEVICES = jax.devices("cpu")
SIZES = 0, 4, 4096  # JAX treats captured scalars, small arrays and large arrays differently.


def program(errors=0, **variants):
    """Add a program, once for each value of its one keyword. `errors=None` varies with JAX."""

    def add(fn):
        for name, values in variants.items():
            for i, value in enumerate(values):
                variant = functools.partial(fn, **{name: value})
                PROGRAMS.append(pytest.param(variant, errors, id=f"{fn.__name__}-{i}"))
        if not variants:
            PROGRAMS.append(pytest.param(fn, errors, id=fn.__name__))

    return add


def ones(size=4, value=1.0):
    return jnp.asarray(np.full((size,) if size else (), value, np.float32)) + 0


def with_slope(config):
    """The identity, whose gradient is scaled by what `config` holds when the rule runs."""
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g * config.slope,))
    return f


def halved(fn):
    @functools.wraps(fn)
    def wrapper(x):
        return fn(x) / 2

    return wrapper


@flax.struct.dataclass
class Box:
    value: jax.Array
    label: object = flax.struct.field(pytree_node=False, default=None)


# safetrain.jit


@program(wrap=[jax.grad, jax.vmap, jax.checkpoint, jax.jacfwd, halved, lambda f: f])
def wrapped_and_then_staged(lib, see, wrap):
    x, f = jnp.arange(3.0), wrap(lib.jit(lambda x: jax.nn.relu(x * x).sum()))
    for outer in (jax.jit, lib.jit):
        see(lambda: outer(f).lower(x).compile()(x))
        see(lambda: jax.export.export(outer(f))(x).call(x))
        see(lambda: outer(f).trace(x).out_info.shape)
    see(lambda: jax.eval_shape(f, x).shape)
    see(lambda: jax.make_jaxpr(f)(x).out_avals[0].shape)


@program()
def exported_after_a_call_with_its_rule_and_any_length(lib, see):
    for slope in (2.0, 3.0):
        g, w = with_slope(types.SimpleNamespace(slope=slope)), ones(0, slope)
        f = lib.jit(lambda x: g(x * w).sum())
        see(lambda: f(ones()))
        see(lambda: jax.export.export(f)(ones()).vjp().call(ones(), ones(0)))
        any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
        see(lambda: jax.export.export(f)(any_length).call(ones(7)))


@program(
    errors=None,
    options=[
        lambda: {"donate_argnums": -1},
        lambda: {"donate_argnums": (0, -2)},
        lambda: {"donate_argnums": iter([1])},
        lambda: {"donate_argnums": np.int64(1)},
        lambda: {"donate_argnames": (name for name in "b")},
        lambda: {"donate_argnums": 0, "donate_argnames": "c"},
        lambda: {"static_argnums": -1, "donate_argnums": range(2)},
        lambda: {"static_argnames": iter(["n"]), "donate_argnames": {"a"}},
        lambda: {"static_argnums": [3], "static_argnames": (), "keep_unused": True},
        lambda: {"in_shardings": None, "out_shardings": None, "inline": True},
        lambda: {"in_shardings": jax.NamedSharding(jax.sharding.Mesh(DEVICES, "x"), jax.P())},
    ],
)
def options_and_call_forms(lib, see, options):
    for wrap in (lambda x: x, Box):
        w, unwrap = ones(), lambda x: jax.tree.leaves(x)[0]
        f = lib.jit(lambda a, b, c, n=2: (unwrap(a) + w, b * n, c + 1), **options())
        forms = [
            lambda a, b, c: f(a, b, c),
            lambda a, b, c: f(a, b, c, 3),
            lambda a, b, c: f(a, c=c, b=b, n=3),
        ]
        for form in forms * 2:
            a, b, c = ones(), ones(), ones()
            see(lambda: form(wrap(a), b, c), a, b, c, w)


@program()
def shardings_for_custom_nodes_and_static_arguments(lib, see):
    mesh, w = jax.sharding.Mesh(DEVICES, "x"), ones()
    split, whole = jax.NamedSharding(mesh, jax.P("x")), jax.NamedSharding(mesh, jax.P())
    for label in "ab":
        f = lib.jit(
            lambda box, n, pair: (Box(box.value * n + w, label), pair),
            static_argnums=1,
            in_shardings=[Box(split, label), (whole, None)],
            out_shardings=(split, (None, whole)),
        )
        result = f(Box(ones(), label), 2, (ones(), [ones(), ones()]))
        see(lambda: (result, [str(x.sharding.spec) for x in jax.tree.leaves(result)]))


@program(errors=None, size=SIZES)
def captured_arrays_and_devices(lib, see, size):
    mesh = jax.sharding.Mesh(DEVICES, "x")
    split = jax.NamedSharding(mesh, jax.P("x") if size else jax.P())
    placed = [jax.device_put(ones(size), where) for where in (DEVICES[0], DEVICES[1], split)]
    for w in (np.asarray(ones(size)), ones(size), *placed):
        f = lib.jit(lambda x: x + w)
        see(lambda: f(1.0))
        for device in DEVICES[:2]:
            see(lambda: f(jax.device_put(1.0, device)))
        for context in (jax.default_device(DEVICES[2]), jax.set_mesh(mesh)):
            with context:
                see(lambda: f(1.0))
                see(lambda: lib.jit(lambda x: x + w)(1.0))


@program(size=(0, 4))
def a_loop_over_a_function_that_captures_a_committed_array(lib, see, size):
    w = jax.device_put(ones(size, 2.0), DEVICES[1])
    f = lib.jit(lambda x: x * w)
    for x in (ones(), jax.device_put(ones(), DEVICES[0])):
        see(lambda: lib.lax.scan(lambda x, _: (f(x), None), x, length=2))
        see(lambda: lib.lax.cond(True, f, abs, x))
    see(lambda: f(ones()))


@program()
def a_numpy_array_beside_a_committed_one_changes_between_loops(lib, see):
    w, shift = jax.device_put(ones(), DEVICES[1]), np.zeros(4, np.float32)
    f = lib.jit(lambda x: x * w + shift)
    for _ in range(2):
        see(lambda: np.array(lib.lax.scan(lambda x, _: (f(x), None), ones(), length=2)[0]))
        shift += 1


@program()
def captured_arrays_of_every_type(lib, see):
    weak, key = jnp.full(4, 2.0), jax.random.key(1)
    for place in (lambda x: x, lambda x: jax.device_put(x, DEVICES[1])):
        captured = [place(x) for x in (weak, weak[0], key, jnp.ones(2, jnp.bfloat16))]
        see(lambda: lib.jit(lambda x: (captured, x * captured[0]))(jnp.ones(4, jnp.float16)))
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=DEVICES)):
        w = jax.device_put(ones(), jax.P("x"))
        see(lambda: str(lib.jit(lambda x: x * w)(2.0).sharding.spec))


@program(errors=None, size=SIZES)
def captured_and_then_donated(lib, see, size):
    for first_use in (lambda f: f(1.0), lambda f: f.lower(1.0) and None):
        w = ones(size)
        f = lib.jit(lambda x, w=w: x + w)
        see(lambda: first_use(f))
        see(lambda: lib.jit(lambda w: w - 1, donate_argnums=0)(w), w)
        see(lambda: f(1.0))
        if size < SIZES[-1]:
            see(lambda: f.lower(1.0).compile()(1.0))


@program()
def captured_from_host_memory(lib, see):
    w = jax.device_put(ones(), ones().sharding.with_memory_kind("pinned_host"))
    see(lambda: (lib.jit(lambda x: w + x)(w), str(jax.typeof(lib.jit(lambda: w)()))))


@program(size=SIZES)
def numpy_arrays_changed_between_functions(lib, see, size):
    def functions(table):
        inner = jax.jit(lambda x: x * table)
        in_loop = lambda x: jax.lax.fori_loop(0, 2, lambda i, x: inner(x), x + 0 * table).sum()
        return [lambda x: (x * table).sum(), in_loop]

    table = np.full((size,) if size else (), 2, np.float32)
    first = [lib.jit(fn) for fn in functions(table)]
    see(lambda: [f(1.0) for f in first])
    table[...] = 3
    if size < SIZES[-1]:  # Whether JAX sees a large one change depends on its alignment.
        see(lambda: [f(1.0) for f in first])
    for value in (table, np.full_like(table, 2)):  # The second shares the first's programs.
        see(lambda: [jax.value_and_grad(lib.jit(fn))(1.0) for fn in functions(value)])


@program()
def a_living_function_keeps_its_trace(lib, see):
    config = types.SimpleNamespace(scale=2.0, slope=5.0)
    g = with_slope(config)
    f = lib.jit(lambda x: g(jax.nn.relu(x)) * config.scale)
    see(lambda: f(1.0))
    config.scale = 3.0
    see(lambda: (f(1.0), jax.value_and_grad(f)(1.0), lib.jit(lambda x: f(x))(1.0)))
    see(lambda: f.lower(1.0).compile()(1.0))
    see(lambda: f(jnp.ones(2)))
    f.clear_cache()
    see(lambda: f(1.0))


@program(use=[lambda f, box: f.eval_shape(box), lambda f, box: jax.grad(f)(box)])
def tracing_again_leaves_the_calls_alone(lib, see, use):
    config = types.SimpleNamespace(scale=1.0, slope=2.0)
    g = with_slope(config)
    f, boxes = lib.jit(lambda box: g(box.value) * config.scale), [Box(1.0, "a"), Box(1.0, "b")]
    see(lambda: [f(box) for box in boxes])
    config.scale = 3.0
    use(f, boxes[1])
    see(lambda: [f(box) for box in boxes])


@program()
def static_arguments_with_a_hash_of_their_own(lib, see):
    class Named(collections.namedtuple("Named", "scale sizes")):
        __hash__ = lambda self: hash(self.scale)

    @dataclasses.dataclass(unsafe_hash=True)
    class Node:
        scale: int
        extra: object = dataclasses.field(default=None, hash=False)

    cycle = Node(4)
    cycle.extra = cycle
    f = lib.jit(lambda x, static: x * static.scale, static_argnums=1)
    for static in (Named(2, [1]), Node(3, ([],)), cycle) * 2:
        see(lambda: f(1.0, static))
    with jax.disable_jit():
        see(lambda: lib.jit(len, static_argnums=0)([1, 2]))


@program(
    setting=[
        jax.enable_x64,
        jax.disable_jit,
        jax.debug_nans,
        jax.checking_leaks,
        lambda: jax.default_matmul_precision("bfloat16"),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.transfer_guard("disallow"),
    ]
)
def a_setting_changes_between_calls(lib, see, setting):
    config, w, x = {"scale": 1}, ones(), ones()
    f = lib.jit(lambda x: x * w * config["scale"])
    for config["scale"], context in enumerate([contextlib.nullcontext, setting] * 2, 1):
        with context():
            result = f(x), lib.jit(lambda x: x * w)(x)
        see(lambda: result)


@program()
def named_axes_and_checkify(lib, see):
    f = lib.jit(lambda x: x * jax.lax.axis_size("i") + jax.lax.psum(x, "i"))
    for size in (2, 3):
        see(lambda: jax.vmap(f, axis_name="i")(ones(size)))
    checked = checkify.checkify(lib.jit(jnp.log), checkify.float_checks)
    see(lambda: [checked(x)[0].get() is None for x in (1.0, -1.0)])


@program(errors=7)
def bad_calls(lib, see):
    f = lib.jit(lambda x, y: x + y, donate_argnums=0)
    x, far = ones(), [jax.device_put(ones(), device) for device in DEVICES[:2]]
    see(lambda: f(x, ones()), x)
    for y in ("text", ones(3), jax.ShapeDtypeStruct((4,), np.float32), 2**70):
        see(lambda: f(ones(), y))
    see(lambda: f(*far), *far)
    see(lambda: f(x, ones()))
    see(lambda: lib.jit(lambda n: n, static_argnums=0)([1]))


@program()
def effects_run_once_a_call(lib, see):
    log, ref = [], jax.new_ref(ones())

    def f(x):
        ref[...] += x
        jax.debug.callback(lambda x: log.append(float(x)), x, ordered=True)

    step = lib.jit(f)
    for x in (1.0, 2.0, ones(0, 3.0)):
        step(x), lib.jit(lambda x: step(x))(x)
    jax.effects_barrier()
    see(lambda: (log, ref[...]))


@program()
def a_node_that_never_equals_itself(lib, see):
    @jax.tree_util.register_pytree_node_class
    class Odd:
        def __init__(self, value):
            self.value = value

        tree_flatten = lambda self: ([self.value], object())
        tree_unflatten = classmethod(lambda cls, _, leaves: cls(*leaves))

    f = lib.jit(lambda odd: odd.value + 1)
    see(lambda: [f(Odd(x)) for x in (1.0, 2.0)] + [f.eval_shape(Odd(1.0)).shape])


def rule_bodies():
    def jvp(fn):
        wrapped = jax.custom_jvp(fn)
        wrapped.defjvp(lambda primals, tangents: (fn(*primals), tangents[0]))
        return wrapped

    def vjp(fn):
        wrapped = jax.custom_vjp(fn)
        wrapped.defvjp(lambda x: (fn(x), None), lambda _, g: (g,))
        return wrapped

    mesh = jax.sharding.Mesh(DEVICES[:2], "x")
    return [jvp, vjp, lambda fn: jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())]


@program(wrap=rule_bodies())
def reading_a_live_outer_value(lib, see, wrap):
    outer = lambda scale, x: wrap(lib.jit(lambda v: v * scale))(x).sum()
    see(lambda: lib.jit(outer)(2.0, ones()))
    see(lambda: lib.jit(jax.grad(outer, 1))(2.0, ones()))


@program()
def rules_that_look_like_jaxs_own(lib, see):
    for slope in (2.0, 3.0):
        for fn in (jnp.floor, jax.nn.relu.fun):
            straight = jax.custom_jvp(fn)
            straight.defjvps(functools.wraps(fn)(lambda t, result, x: t * slope))
            see(lambda: jax.grad(lib.jit(lambda x: straight(x)))(1.0))
    for fn in (jax.nn.relu, lambda x: jnp.maximum(x, 0)):
        see(lambda: jax.grad(lib.jit(lambda x: fn(x)))(0.0))


# Sweeps


@dataclasses.dataclass
class Config:
    """Equal to any other, whatever its `scale`."""

    def __init__(self, scale):
        self.scale = scale


class Scaled(nn.Module):
    config: object

    def __call__(self, x):
        return x * self.config.scale


@program(outer=["jax", "ours"])
def each_trial_runs_its_own_model(lib, see, outer):
    step = (jax if outer == "jax" else lib).jit(lambda state: state.apply_fn({}, ones()))
    teacher, table = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), np.ones((5000, 1000), np.float32)
    for scale in (1.0, 2.0):
        teacher.bias[...], table[:] = jnp.full(4, scale), scale
        readers = lambda _, x: teacher(x), lambda _, x: x * table[0, 0]
        for apply_fn in (Scaled(Config(scale)).apply, *readers):
            tx = lib.optax.sgd(0.1)
            see(lambda: step(lib.TrainState.create(apply_fn=apply_fn, params={}, tx=tx)))


@program(outer=["jax", "ours"])
def each_trial_runs_its_own_schedule(lib, see, outer):
    step = (jax if outer == "jax" else lib).jit(lambda s: s.apply_gradients(grads=[ones()]).params)
    config = {}
    schedule = lambda count: config["lr"]
    for lr in (1.0, 2.0):
        for make in (lib.optax.sgd, lambda s: lib.optax.chain(lib.optax.sgd(s))):
            config["lr"] = 0.0
            state = lib.TrainState.create(apply_fn=None, params=[ones()], tx=make(schedule))
            config["lr"] = lr
            see(lambda: step(state))


@program()
def sequentials_as_static_arguments(lib, see):
    count = lib.jit(
        lambda m: len(jax.tree.leaves(m.init(jax.random.key(0), ones()))), static_argnums=0
    )
    a, b, nest = nn.Dense(4), nn.Dense(4), lib.Sequential
    for layers in ([a, b], [a, a], [nest([a]), b], [nest([a]), a]):
        # Upstream's are equal whatever their ties, so it needs a new function each time.
        if lib is not OURS:
            count.clear_cache()
        see(lambda: count(lib.Sequential(layers)))


# Un-jitted optimizers, control flow and layers


@program(make=[lambda ox: ox.sgd(0.1), lambda ox: ox.sgd(lambda n: 0.1)])
def a_numpy_gradient_is_refilled(lib, see, make):
    tx, size = make(lib.optax), 2_000_000
    buffer = np.zeros(size + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4  # JAX shares only memory that is aligned.
    grad, state, updates = buffer[start : start + size], tx.init(ones(size)), []
    for i in range(8):
        grad[:] = i
        update, state = tx.update(grad, state)
        updates.append(np.array(update) if lib is not OURS else update)
    grad[:] = -1
    see(lambda: [np.array([np.min(u), np.max(u)], np.float32) for u in updates])


@program()
def a_loop_body_reads_a_changed_global(lib, see):
    config = types.SimpleNamespace(step=0)
    for config.step in (1, 2, ones(0, 3.0), ones(0, 4.0)):
        see(lambda: lib.lax.fori_loop(0, 3, lambda i, x: x + config.step, ones(0)))


@program(order=[jax.grad, lambda f: jax.grad(lambda x: jax.grad(f)(x) * x)])
def repeat_with_a_changed_rule(lib, see, order):
    config = types.SimpleNamespace(slope=1.0)
    reverse = with_slope(config)

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.relu(reverse(x) * x) * self.param("w", nn.initializers.ones, ())

    net = lib.Repeat(Block(), 2)
    variables = net.init(jax.random.key(0), ones(0))
    for config.slope in (1.0, 2.0, 3.0):
        see(lambda: order(lambda x: net.apply(variables, x))(ones(0)))


class Noisy(nnx.Module):
    def __init__(self, seed, act):
        self.linear, self.drop = nnx.Linear(4, 4, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5)
        self.act = act

    def __call__(self, x, rngs):
        return x + self.drop(self.act(self.linear(x)), rngs=rngs)


@program(run=[lambda f: f, nnx.jit])
def nnx_blocks_with_lambdas_and_rngs_at_call_time(lib, see, run):
    model = lib.nnx_repeat([Noisy(seed, lambda x: nnx.relu(x) * 2) for seed in range(3)])
    call, rngs = run(lambda model, rngs: model(ones(), rngs=rngs)), nnx.Rngs(dropout=1)
    for change in (model.train, model.train, model.eval):
        change()
        see(lambda: (call(model, rngs), rngs.dropout.count[...]))
    model.set_attributes(act=jnp.sin)
    see(lambda: call(model, rngs))


@program()
def nnx_blocks_that_differ_only_in_their_rules(lib, see):
    rules = [with_slope(types.SimpleNamespace(slope=slope)) for slope in (2.0, 5.0)]
    model = lib.nnx_repeat([Noisy(0, rule) for rule in rules])
    model.eval()
    see(lambda: jax.grad(lambda x: model(x, rngs=nnx.Rngs(0)).sum())(ones()))


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize(("fn", "errors"), PROGRAMS)
def test_agrees_with_upstream(fn, errors):
    assert_agree(fn, errors=errors)


@pytest.mark.parametrize(
    "jit",
    [
        lambda f, **options: jax.jit(lambda x: f(x) * 1.001, **options),
        lambda f, **options: jax.jit(f),
        lambda f, **options: jax.jit(lambda x: f(x).astype(jnp.float16), **options),
        lambda f, **options: lambda x: {}[0],
    ],
    ids=["value", "deletion", "dtype", "error"],
)
def test_the_harness_sees_a_planted_fault(jit):
    def planted(lib, see):
        x = ones()
        see(lambda: lib.jit(lambda x: x + 1, donate_argnums=0)(x), x)

    with pytest.raises(AssertionError, match="outcome 0"):
        assert_agree(planted, types.SimpleNamespace(jit=jit))
