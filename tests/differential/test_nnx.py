"""NNX programs: a table of them, and seeded ones that change the model between steps."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tests.differential.harness import assert_agree
from tests.differential.test_table import DEVICES

pytestmark = pytest.mark.filterwarnings(
    "ignore:Some donated buffers", "ignore:Variable hooks", "ignore:Using 'Module.sow"
)

SEEDS, QUICK_SEEDS = 60, 2
MODES = {
    "graph": {},
    "tree": {"graph": False},
    "graph without updates": {"graph": True, "graph_updates": False},
}
MESH = jax.sharding.Mesh(np.array(DEVICES[:2]), "x")
SPLIT, WHOLE = jax.NamedSharding(MESH, jax.P("x")), jax.NamedSharding(MESH, jax.P())
PROGRAMS = []


def program(*modes, errors=0):
    """Adds a function of `(lib, see, jit)` to the table, in these modes or in all."""

    def add(fn):
        for mode in modes or MODES:
            PROGRAMS.append(pytest.param(fn, mode, errors, id=f"{fn.__name__}-{mode}"))

    return add


def batch(scale=1.0):
    return jnp.asarray(np.arange(8, dtype="f").reshape(2, 4) * scale / 8)


def values(*nodes):
    """All that they hold, by path."""
    return {str(path): x for path, x in nnx.to_flat_state(nnx.as_pure(nnx.state(nodes)))}


class Scale(nnx.Module):
    def __init__(self, number):
        self.w = nnx.Param(jnp.asarray(np.linspace(number, 1, 4, dtype="f")))
        self.calls = nnx.BatchStat(jnp.zeros((), "i"))

    def __call__(self, x):
        self.calls[...] += 1
        return x * self.w[...] * self.w.get_metadata().get("gain", 1)


class Net(nnx.Module):
    def __init__(self, seed=0):
        self.first, self.second = Scale(seed + 2), Scale(seed + 3)
        self.layers, self.listed = nnx.List([Scale(0.5)]), nnx.data([Scale(0.25)])
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(seed))
        self.drop = nnx.Dropout(0.25, rngs=nnx.Rngs(seed))
        self.offset, self.activation, self.sows = 0.5, jnp.tanh, False
        self.table = jnp.ones(4)

    def __call__(self, x):
        x = self.norm(self.second(self.first(x)))
        for layer in [*self.layers, *self.listed]:
            x = self.activation(layer(x) + self.offset)
        if self.sows:
            self.sow(nnx.Intermediate, "seen", x.sum(), jnp.add, lambda: 0.0)
        return self.drop(x) * self.table + getattr(self, "extra", 0)


def forward(model, x):
    return model(x)


def train(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


def thrice(see, call, *nodes):
    """The third call is the first that is sure to take a shortcut."""
    for _ in range(3):
        see(lambda: (call(), values(*nodes)))


@program()
def training_with_metrics(lib, see, jit):
    model, metric = Net(), nnx.metrics.Average()
    optimizer = lib.nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    step = jit(lambda m, o, metric, x: metric.update(values=train(m, o, x)))
    thrice(see, lambda: step(model, optimizer, metric, batch()), model, optimizer, metric)
    metric.reset()
    thrice(see, lambda: step(model, optimizer, metric=metric, x=batch(2)), model, metric)


@program()
def donation(lib, see, jit):
    model, step = Scale(2), jit(lambda m, x, frozen: m(x) * frozen.w[...], donate_argnums=(0, 1))
    frozen = Scale(3)
    for _ in range(4):
        x = batch()
        see(lambda: (step(model, x, frozen), values(model)), x, model.w[...], frozen.w[...])


@program("graph")
def a_clone_survives_donation_after_a_plain_call(lib, see, jit):
    model, plain, donating = Net(), jit(forward), jit(forward, donate_argnums=0)
    for _ in range(3):
        kept = lib.nnx.clone(model), jax.device_put(nnx.state(model), DEVICES[0])
        plain(model, batch())
        donating(model, batch())
        see(lambda: values(kept))


@program()
def static_arguments(lib, see, jit):
    model, step = Scale(2), jit(lambda m, n, x, up=True: m(x) * n * up, static_argnames=("n", "up"))
    for n, up in [(1, True), (1, True), (1, True), (2, True), (2, False), (1, True)]:
        see(lambda: (step(model, n, batch(), up=up), step(model, n=n, x=batch()), values(model)))


@program("graph", errors=1)
def a_static_module(lib, see, jit):
    see(lambda: jit(lambda m, x: m.w[...] * x, static_argnums=0)(Scale(2), batch()))


@program()
def shardings(lib, see, jit):
    model = Scale(2)
    step = jit(forward, in_shardings=(WHOLE, SPLIT), out_shardings=SPLIT)
    thrice(see, lambda: step(model, batch()), model)
    see(lambda: [str(x.sharding.spec) for x in (model.calls[...], step(model, batch()))])


@program("graph")
def state_shardings(lib, see, jit):
    model, by_type = Scale(2), nnx.StateSharding({nnx.Param: SPLIT, ...: WHOLE})
    step = jit(lambda m, n, x: m(x) * n, in_shardings=(by_type, None), static_argnums=1)
    thrice(see, lambda: step(model, 2, batch()), model)
    see(lambda: str(model.w[...].sharding.spec))


@program()
def a_batch_on_other_devices(lib, see, jit):
    step = jit(forward)
    for place in (DEVICES[1], WHOLE):
        model = Scale(2)
        thrice(see, lambda: step(model, batch()), model)
        thrice(see, lambda: step(model, jax.device_put(batch(), place)), model)


@program()
def methods(lib, see, jit):
    class Jitted(Scale):
        __call__ = jit(Scale.__call__)

    one, other = Jitted(2), Jitted(3)
    thrice(see, lambda: (one(batch()), other(batch())), one, other)


@program("graph", errors=1)
def a_bound_method(lib, see, jit):
    see(lambda: jit(Scale(2).__call__))


@program()
def nesting(lib, see, jit):
    model, inner = Scale(2), jit(forward)
    by_layer = {"in_axes": (nnx.Carry, 0), "out_axes": (nnx.Carry, 0)}
    for outer in [
        inner,
        jit(lambda m, x: inner(m, inner(m, x))),
        nnx.jit(lambda m, x: inner(m, x)),
        lambda m, x: values(lib.nnx.grad(lambda m: inner(m, x).sum())(m)),
        lib.nnx.vmap(inner, in_axes=(None, 0)),
        lib.nnx.remat(inner),
        lambda m, x: lib.nnx.scan(lambda m, row: (m, inner(m, row)), **by_layer)(m, x)[1],
        lambda m, x: lib.nnx.cond(x[0, 1] > 0, inner, inner, m, x),
        inner,
    ]:
        thrice(see, lambda: outer(model, batch()), model)


@program(errors=1)
def a_captured_module_cannot_change(lib, see, jit):
    model, inner = Scale(2), jit(forward)
    thrice(see, lambda: inner(model, batch()), model)
    see(lambda: jax.jit(lambda x: inner(model, x))(batch()))


@program()
def results_with_variables(lib, see, jit):
    model = Scale(2)
    gradient = jit(lambda m, x: nnx.grad(lambda m: m(x).sum())(m))
    thrice(see, lambda: gradient(model, batch()), model)
    build = jit(lambda x: [Scale(3), x])
    thrice(see, lambda: values(*build(batch())))


@program("graph")
def results_that_share(lib, see, jit):
    model = Scale(2)
    give_back, twins = jit(lambda m, x: (m, m.w, m(x))), jit(lambda: [Scale(3)] * 2)
    for _ in range(3):
        same, w, y = give_back(model, batch())
        one, other = twins()
        see(lambda: (same is model, w is model.w, one is other, y))


@program()
def copying_one_model_to_another(lib, see, jit):
    def copy(target, online):
        target.w[...] = online.w[...]

    target, online, step = Scale(2), Scale(3), jit(copy)
    donating = jit(forward, donate_argnums=0)
    for _ in range(3):
        step(target, online)
        change = donating(online, batch())[0]
        online.w[...] += change
        see(lambda: values(target, online))


@program()
def changes_of_structure_inside(lib, see, jit):
    def swap(model):
        model.first, model.second = model.second, model.first

    def renew(model):
        model.first.w = nnx.Param(model.first.w[...] + 1)

    def count(model):
        model.table += 1

    for change in (swap, renew, count, lambda model: model.eval()):
        model, step = Net(), jit(change)
        first, w = model.first, model.first.w
        for _ in range(3):
            step(model)
            see(lambda: (values(model), model.first is first, first.w is w, w[...]))
            see(lambda: model.drop.deterministic)


@program()
def a_variable_that_holds_a_dict(lib, see, jit):
    def note(log, x):
        log["last"] = log["last"] + x
        return log["fixed"]

    log, step = nnx.Variable({"last": jnp.zeros(()), "fixed": jnp.ones(())}), jit(note)
    thrice(see, lambda: step(log, 2.0), log)


@program()
def host_values_in_variables(lib, see, jit):
    held = [nnx.Variable(1), nnx.Variable(np.ones(2)), nnx.Variable(2.5)]

    def count(held, rate):
        held[0].set_value(held[0].get_value() + 1)
        return held[1][...] * held[2].get_value() * rate

    step = jit(count)
    for rate in (0.1, 0.2, 0.3, 3, np.float32(2)):
        see(lambda: (step(held, rate), values(held)))


@program("graph")
def an_array_becomes_a_static_number(lib, see, jit):
    class Loose(nnx.Module, pytree=False):
        def __init__(self):
            self.number = jnp.asarray(1.0)

    model, step = Loose(), jit(lambda m: jnp.asarray(isinstance(m.number, float)))
    thrice(see, lambda: step(model))
    model.number = 1.0
    thrice(see, lambda: step(model))


@program()
def changing_shapes_and_fresh_streams(lib, see, jit):
    def noisy(model, rngs, data):
        x = data.pop("x")
        return model(x) + rngs.normal(()) if len(x) > 1 else x

    model, step = Scale(2), jit(noisy)
    for i in range(7):
        rngs = nnx.Rngs(i)
        see(lambda: (step(model, rngs, {"x": batch()[: 1 + i % 2]}), values(model, rngs)))


@program(errors=2)
def bad_arguments_after_good_ones(lib, see, jit):
    model, step = Scale(2), jit(forward)
    thrice(see, lambda: step(model, batch()), model)
    see(lambda: step(model, "text"))
    see(lambda: step(model, jnp.ones(3)))
    thrice(see, lambda: step(model, batch()), model)


@program("graph")
def cached_partial(lib, see, jit):
    for cached in (nnx.cached_partial, lib.nnx.cached_partial):
        model = Scale(2)
        step = cached(jit(forward), model)
        thrice(see, lambda: step(batch()), model)


@program()
def ahead_of_time(lib, see, jit):
    model, step = Scale(2), jit(forward)
    for _ in range(2):
        compiled = step.lower(model, batch()).compile()
        thrice(see, lambda: (compiled(model, batch()), step(model, batch())), model)
        see(lambda: str(step.eval_shape(model, batch()).shape))
        model, step = Scale(3), jit(lambda model, x: model(x) + 1)
        step(model, batch())


@program()
def settings(lib, see, jit):
    model, step = Scale(2), jit(lambda m, x: m(x) + np.float64(1))
    thrice(see, lambda: step(model, batch()), model)
    for setting in (jax.enable_x64, jax.disable_jit):
        with setting():
            thrice(see, lambda: step(model, batch()), model)


@program()
def references(lib, see, jit):
    with nnx.var_defaults(ref=True):
        model = Scale(2)
    step = jit(forward)
    thrice(see, lambda: step(model, batch()), model)


@program("graph")
def unjitted_control_flow(lib, see, jit):
    model, x = Scale(2), batch()
    body = lambda pair: (pair[0], pair[0](pair[1]))
    for call in [
        lambda: lib.nnx.switch(1, [forward, lambda m, x: -m(x)], model, x),
        lambda: lib.nnx.fori_loop(0, 3, lambda i, pair: body(pair), (model, x))[1],
        lambda: lib.nnx.while_loop(lambda pair: pair[1].sum() < 9, body, (model, x))[1],
    ]:
        thrice(see, call, model)
    rnn = lib.nnx.RNN(nnx.GRUCell(4, 3, rngs=nnx.Rngs(0)))
    see(lambda: (rnn(x[None]), values(rnn)))
    total = lambda rnn: rnn(x[None]).sum()
    see(lambda: values(lib.nnx.grad(total)(rnn), lib.nnx.grad(lib.nnx.remat(total))(rnn), rnn))


@pytest.mark.parametrize(("fn", "mode", "errors"), PROGRAMS)
def test_table(fn, mode, errors):
    def run(lib, see):
        fn(lib, see, functools.partial(lib.nnx.jit, **MODES[mode]))

    assert_agree(run, errors=errors)


@dataclasses.dataclass(frozen=True)
class Shifted:
    by: float

    def __call__(self, x):
        return jnp.sin(x + self.by)


def generated(seed, lib, see):
    rng = random.Random(seed)
    number = lambda: rng.choice([0.5, 1.5, 2.0])
    options = rng.choice([{}, {}, *MODES.values()])
    donation = rng.choice([{}, {}, {"donate_argnums": 0}])
    model, spare = Net(0), Net(1)
    predict = lib.nnx.jit(forward, **options, **donation)

    @functools.partial(lib.nnx.jit, **options)
    def descend(model, x):
        grads = nnx.grad(lambda model: model(x).sum())(model)
        params = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda p, g: p - 0.01 * g, params, grads))

    def exchange():
        nonlocal model, spare
        model, spare = spare, model

    def swap(a, b, name):
        mine, theirs = getattr(a, name), getattr(b, name)
        setattr(a, name, theirs)
        setattr(b, name, mine)

    hooks = [lambda variable, value: value * 2, lambda variable, value: value + 1]
    changes = [
        exchange,
        lambda: model.train(),
        lambda: model.eval(),
        lambda: setattr(model, "offset", number()),
        lambda: setattr(model, "extra", number()),
        lambda: hasattr(model, "extra") and delattr(model, "extra"),
        lambda: setattr(model, "activation", rng.choice([jnp.cos, Shifted(number())])),
        lambda: setattr(model, "table", jnp.full(rng.choice([1, 4]), number())),
        lambda: setattr(model, "sows", not model.sows),
        lambda: nnx.pop(model, nnx.Intermediate),
        lambda: setattr(model, "first", Scale(number())),
        lambda: setattr(model, "second", model.first),
        lambda: setattr(model.second, "w", model.first.w),
        lambda: setattr(model.second, "w", nnx.Param(jnp.full(4, number()))),
        lambda: setattr(model.second, "w", nnx.Cache(jnp.full(4, number()))),
        lambda: swap(model.first, model.second, "w"),
        lambda: swap(model, spare, "first"),
        lambda: model.first.w.set_value(jnp.full(4, number())),
        lambda: model.first.w.set_metadata(gain=number()),
        lambda: model.first.w.set_metadata(on_get_value=rng.choice(hooks)),
        lambda: model.first.calls.set_metadata(on_set_value=rng.choice(hooks)),
        lambda: model.layers.append(Scale(number())),
        lambda: model.listed.append(Scale(number())),
        lambda: model.listed.reverse(),
        lambda: model.listed.__setitem__(0, Scale(number())),
        lambda: nnx.reseed(model, default=rng.randrange(9), dropout=rng.randrange(9)),
    ]
    for _ in range(6):
        step, x = rng.choice([predict, predict, descend]), batch(number())
        for _ in range(2):
            see(lambda: (step(model, x), values(model), values(spare)))
        for change in rng.choices(changes, k=rng.randint(1, 2)):
            change()


@pytest.mark.parametrize(
    "seed",
    [pytest.param(s, marks=[] if s < QUICK_SEEDS else pytest.mark.full) for s in range(SEEDS)],
)
def test_random_changes_between_steps(seed):
    assert_agree(functools.partial(generated, seed))
