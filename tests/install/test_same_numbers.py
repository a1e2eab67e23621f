"""Programs on which safetrain's own imports differ from upstream. Under `install` none may."""

import functools
import warnings

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

from tests.differential.harness import INSTALLED, assert_agree
from tests.differential.test_table import DEVICES
from tests.optional_nnx import nnx

X = jnp.array([0.3, -2.0])
PROGRAMS = []


def program(fn):
    PROGRAMS.append(fn)
    return fn


def steps(see, tx, grads, count=1, state=None):
    state = tx.init(grads) if state is None else state
    for _ in range(count):
        updates, state = tx.update(grads, state, grads)
    see(lambda: (updates, state))
    return state


@program
def radam_with_its_rounding_errors(see):
    steps(see, optax.radam(1.0), X, 6)
    steps(see, optax.inject_hyperparams(optax.radam)(1.0, b2=0.9999), X, 7)


@program
def radam_inside_control_flow(see):
    steps(see, optax.apply_if_finite(optax.radam(1.0), 1), X, 6)
    see(lambda: jax.jit((tx := optax.radam(1.0)).update)(X, steps(see, tx, X, 5)))


@program
def a_nan_that_stays_in_multi_steps(see):
    tx = optax.MultiSteps(optax.sgd(1.0), 2)
    steps(see, tx, X, 3, steps(see, tx, X * jnp.nan))


@program
def arguments_that_are_changed_in_place(see):
    rate, mask, scales = np.array(0.5, "f"), {"a": True}, {1: 0.5}
    schedule = optax.piecewise_constant_schedule(1.0, scales)
    optimizers = optax.sgd(rate), optax.chain(optax.masked(optax.scale(2.0), mask))
    optimizers += (optax.sgd(schedule),)
    for rate[...], mask["a"], scales[1] in [(0.5, True, 0.5), (0.25, False, 0.1)]:
        for tx in optimizers:
            steps(see, tx, {"a": X}, 2)


@program
def numpy_gradients_in_double_precision(see):
    steps(see, optax.sgd(0.1), np.array([1 + 1e-12]))


@program
def leaves_on_different_devices(see):
    steps(see, optax.sgd(0.1, momentum=0.9), [jax.device_put(X, d) for d in DEVICES[:2]], 2)


@program
def one_committed_leaf(see):
    steps(see, optax.adam(0.1), [jax.device_put(X, DEVICES[1]), X], 2)


@program
def labels_that_follow_the_order_of_a_dict(see):
    labels = lambda tree: {name: "ab"[i] for i, name in enumerate(tree)}
    tx = optax.partition({"b": optax.sgd(1.0), "a": optax.set_to_zero()}, labels)
    grads = {"embed": X, "body": X}
    see(lambda: list(steps(see, tx, grads).inner_states))
    see(lambda: list(optax.identity().update(grads, ())[0]))


@program
def a_transformation_that_counts_in_place_and_raises_once(see):
    def update(updates, state, params=None):
        state["steps"] += 1
        if state["steps"] == 2:
            raise ValueError("a bad step")
        return updates, state

    own = optax.GradientTransformation(lambda _: {"steps": jnp.zeros((), "i")}, update)
    tx = optax.chain(own, optax.sgd(0.1))
    state, errors = tx.init(X), []
    for _ in range(3):
        try:
            tx.update(X, state)
        except ValueError as error:
            errors.append(str(error))
    see(lambda: (state, errors))


@program
def a_gradient_through_a_rule_uses_the_calls_trace(see):
    same, setting = jax.custom_jvp(lambda x: x), {"scale": 2.0}
    same.defjvps(lambda tangent, *_: tangent)
    f = jax.jit(lambda x, name: (same(x) * setting["scale"]).sum(), static_argnums=1)
    see(lambda: (f(X, "a"), f(X, "b")))
    setting["scale"] = 5.0
    see(lambda: jax.value_and_grad(f)(X, "b"))


@program
def constants_under_a_transfer_guard(see):
    x, table = jax.device_put(X, DEVICES[1]), np.arange(2, dtype="f")
    model = jax.device_put(Scaled(), DEVICES[1])
    calls = [functools.partial(jax.jit(lambda x, k=k: x * k - 1), x) for k in (1.5, 2.5)]
    calls += [functools.partial(jax.jit(lambda x: x * table), x)]
    calls += [functools.partial(nnx.jit(lambda model: model.weight[...] * table), model)]
    for call in calls:
        see(call)
        with jax.transfer_guard("disallow"):
            results = call(), call()
        see(lambda: results)


@program
def a_method_that_is_jitted_again(see):
    class Model:
        scale = 1.0

        def apply(self, x):
            return x * self.scale

    kept = jax.jit((model := Model()).apply)
    see(lambda: kept(X))
    model.scale = 2.0
    see(lambda: jax.jit(model.apply)(X))
    kept = None
    see(lambda: jax.jit(model.apply)(X))


@program
def a_jitted_method_that_is_replaced_to_see_a_change(see):
    class Trainer:
        def set_rate(self, rate, **options):
            self.rate = rate
            self.step = jax.jit(self.update, **options)

        def update(self, x, n):
            return x - self.rate * n

    trainer, model = Trainer(), nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    for options in ({}, {"static_argnums": 1}):
        for rate in (1.0, 2.0, 3.0):
            trainer.set_rate(rate, **options)
            see(lambda: trainer.step(X, 1))
    for _ in range(3):
        model.bias[...] += 1
        predict = jax.jit(model.__call__)
        see(lambda: predict.lower(X).compile()(X))
        see(lambda: predict(X))


@program
def nnx_state_that_changes_in_a_chain_or_a_backward_rule(see):
    rngs, norm = nnx.Rngs(0), nnx.metrics.Average()
    noise = optax.stateless(lambda grads, _: grads + rngs.normal(grads.shape))
    steps(see, optax.chain(optax.chain(noise), optax.sgd(0.1)), X, 2)

    @jax.custom_vjp
    def tap(x):
        return x

    def backward(_, grads):
        norm.update(values=jnp.linalg.norm(grads))
        return (grads,)

    tap.defvjp(lambda x: (x, None), backward)
    see(lambda: nnx.grad(lambda model: tap(model.weight[...]).sum())(Scaled())["weight"][...])
    see(norm.compute)


@program
def a_mesh_that_is_set_in_an_update_a_schedule_or_a_backward_rule(see):
    mesh = jax.make_mesh((1,), ("data",), devices=DEVICES[:1])

    def doubled(x, *_):
        with jax.set_mesh(mesh):
            return jnp.asarray(np.asarray(x * 2))

    steps(see, optax.chain(optax.stateless(doubled), optax.sgd(0.5)), X, 2)
    steps(see, optax.sgd(lambda count: float(doubled(count))), X, 2)
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, grads: (float(doubled(grads)),))
    see(lambda: jax.grad(same)(1.0))
    see(lambda: nnx.grad(lambda model: same(model.weight[0]))(Scaled())["weight"][...])


@program
def a_weakly_typed_initial_state(see):
    see(lambda: optax.scale_by_zoom_linesearch(2).init(X))


@program
def a_pickled_optimizer(see):
    steps(see, cloudpickle.loads(cloudpickle.dumps(optax.sgd(lambda n: 0.5, momentum=0.9))), X, 2)


@program
def a_rebuilt_optimizer_shows_a_changed_setting(see):
    setting = {}
    step = jax.jit(lambda state: state.params * setting["scale"])
    for setting["scale"] in (2.0, 3.0):
        see(lambda: step(TrainState(0, abs, X, optax.sgd(0.1), ())))


@program
def a_function_that_is_jitted_again_is_traced_once(see):
    rng = np.random.default_rng(0)
    noisy = lambda x, n: x + rng.normal()
    for _ in range(2):
        see(lambda: (jax.jit(noisy)(X, 1), jax.jit(noisy, static_argnums=[1])(X, 1)))


class Config:
    def __init__(self):
        self.sizes = {"width": [2]}

    def __eq__(self, other):
        return self.sizes == other.sizes

    def __hash__(self):
        return 0


@program
def an_equal_static_argument_is_traced_once(see):
    traces = []
    f = jax.jit(lambda x, config: traces.append(1) or x, static_argnums=1)
    see(lambda: [f(X, Config()), f(X, Config()), len(traces)])


class Scaled(nnx.Module):
    def __init__(self):
        self.weight, self.options = nnx.Param(X), {"scale": 1.0}


@program
def a_static_attribute_that_is_changed_in_place(see):
    model, f = Scaled(), nnx.jit(lambda model: model.weight[...] * model.options["scale"])
    for model.options["scale"] in (2.0, 2.0, 3.0, 3.0):
        see(lambda: f(model))
    model.options = {"scale": 4.0}
    see(lambda: f(model))


@program
def many_shapes_where_warnings_are_errors(see):
    f = jax.jit(lambda x: x)
    with warnings.catch_warnings(action="error"):
        see(lambda: [f(np.ones(n, "f")) for n in range(17)])


@pytest.mark.parametrize("fn", PROGRAMS)
def test_agrees_with_upstream(fn):
    assert_agree(lambda lib, see: fn(see), INSTALLED, errors=0)
