import gc

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

from safetrain import Repeat, Sequential, stack_layers, unstack_layers
from tests.probes import assert_same, gc_off, live_bytes, live_programs, no_compiles

X, KEY = jnp.cos(jnp.arange(12.0)).reshape(4, 3), jax.random.key(0)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask=1.0, train=False):
        h = nn.BatchNorm(not train)(nn.Dense(3)(x))
        return x + nn.relu(h) * mask


class Affine(nn.Module):
    def setup(self):
        self.scale, self.shift = (self.param(n, nn.initializers.normal(0.5), 3) for n in "ab")

    def __call__(self, x, logdet):
        return x * jnp.exp(self.scale) + self.shift, logdet + self.scale.sum()

    def inverse(self, y, logdet):
        return (y - self.shift) * jnp.exp(-self.scale), logdet - self.scale.sum()


@pytest.mark.parametrize("remat", [False, True, jax.checkpoint_policies.dots_saveable])
def test_agrees_with_the_unrolled_model(remat):
    deep, unrolled = Repeat(Block(), 11, remat), Sequential([Block() for _ in range(11)])
    variables = deep.init(KEY, X)
    kernels = variables["params"]["block"]["Dense_0"]["kernel"]
    assert len(set(kernels[:, 0, 0].tolist())) == 11
    run = lambda model: jax.jit(jax.value_and_grad(lambda v: model.apply(v, X).mean()))
    loss, grads = run(deep)(variables)
    assert_same((loss, unstack_layers(grads)), run(unrolled)(unstack_layers(variables)), rtol=1e-4)


def test_extra_arguments_and_batch_norm():
    deep = Repeat(Block(), 2, return_layers=True)
    variables, mask = deep.init(KEY, X), jnp.array([1.0, 0.0, 1.0])
    (y, layers), stats = deep.apply(variables, X, mask, train=True, mutable="batch_stats")
    x = X
    for i in range(2):
        at = lambda tree: jax.tree.map(lambda a: a[i], {k: v["block"] for k, v in tree.items()})
        x, expected = Block().apply(at(variables), x, mask, train=True, mutable="batch_stats")
        assert_same((layers[i], at(stats)), (x, expected), atol=1e-5)
    assert_same(y, x, atol=1e-5)


def test_each_layer_has_its_own_dropout_mask():
    class Masks(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("intermediates", "input", x)
            return nn.Dropout(0.5, deterministic=False)(jnp.ones_like(x))

    deep = Repeat(Masks(), 3, return_layers=True)
    (_, masks), sown = deep.apply({}, jnp.ones(64), rngs={"dropout": KEY}, mutable=True)
    assert len({mask.tobytes() for mask in masks}) == 3
    assert_same(sown["intermediates"]["block"]["input"][0][1:], masks[:-1])


def test_a_flow_and_its_inverse():
    flow = Repeat(Affine(), 4)
    variables = flow.init(KEY, X, 0.0)
    y, logdet = flow.apply(variables, X, 0.0)
    assert_same(
        (y, logdet),
        Sequential([Affine() for _ in range(4)]).apply(unstack_layers(variables), X, 0.0),
    )
    for args, method in [((), "inverse"), ((Affine.inverse,), "in_reverse")]:
        assert_same(flow.apply(variables, *args, y, logdet, method=method), (X, 0.0), atol=1e-5)
    assert_same(
        flow.apply(variables, "__call__", x=X, logdet=0.0, method=_as_dict),
        {"x": y, "logdet": logdet},
    )


def _as_dict(flow, method, **kwargs):
    step = lambda block, **kwargs: dict(zip(["x", "logdet"], block(**kwargs), strict=True))
    return flow.in_order(step, **kwargs)


def test_nests_and_converts_optimizer_state():
    class Net(nn.Module):
        stacked: bool

        @nn.compact
        def __call__(self, x):
            make = lambda: Sequential([lambda x: nn.Dense(3)(x), nn.tanh], parent=None)
            body = (
                Repeat(make(), 2, parent=None)
                if self.stacked
                else Sequential([make(), make()], parent=None)
            )
            return Sequential([nn.Dense(3, parent=None), body], name="trunk")(x).sum()

    tx = optax.chain(optax.clip(1.0), optax.MultiSteps(optax.adam(0.1), 1))

    def step(stacked, params, state):
        updates, state = tx.update(jax.grad(Net(stacked).apply)(params, X), state)
        return optax.apply_updates(params, updates), state

    step = jax.jit(step, static_argnums=0)
    params = Net(False).init(KEY, X)
    unrolled = step(False, params, tx.init(params))
    stacked = stack_layers(unrolled, "trunk/layers_1")
    assert_same(unstack_layers(stacked, "trunk/layers_1"), unrolled, rtol=0, atol=0)
    assert_same(
        step(True, *stacked), stack_layers(step(False, *unrolled), "trunk/layers_1"), atol=1e-5
    )


def test_a_block_built_in_a_compact_parent_and_a_repeat_of_repeats():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Repeat(Repeat(Sequential([nn.Dense(3), nn.relu]), 2), 5)(x)

    shapes = jax.tree.map(jnp.shape, Net().init(KEY, X)["params"])
    dense = {"kernel": (5, 2, 3, 3), "bias": (5, 2, 3)}
    assert shapes == {"Repeat_1": {"block": {"block": {"layers_0": dense}}}}


def test_sharding_annotations():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    deep = Repeat(nn.Dense(3, kernel_init=init), 2, axis_name="layer")
    variables = deep.init(KEY, X)
    spec = nn.get_partition_spec(variables)["params"]["block"]["kernel"]
    assert spec == jax.P("layer", None, "model")
    unrolled = unstack_layers(variables, axis_name="layer")
    assert unrolled["params"]["layers_1"]["kernel"].names == (None, "model")
    assert_same(deep.apply(stack_layers(unrolled, axis_name="layer"), X), deep.apply(variables, X))


def test_unjitted_calls_compile_once_and_keep_nothing():
    def run(variables):
        apply = lambda v: Repeat(Block(), 3).apply(v, X).sum()
        return apply(variables), jax.grad(apply)(variables)

    variables = Repeat(Block(), 3).init(KEY, X)
    run(variables)
    with gc_off(), no_compiles():
        before = live_bytes()
        run(variables)
        assert live_bytes() == before


def test_unjitted_gradients_follow_a_changed_rule():
    slope = [0.0]
    f = jax.custom_jvp(lambda x: x * 1)
    f.defjvp(lambda p, t: (p[0], t[0] * slope[0]))

    class Custom(nn.Module):
        def __call__(self, x):
            return f(x)

    for slope[0] in (2.0, 3.0):
        assert jax.grad(lambda x: Repeat(Custom(), 2).apply({}, x))(1.0) == slope[0] ** 2


@pytest.mark.parametrize(
    ("act", "remat"),
    [
        (jax.vmap(nn.relu), True),
        (nn.softplus, jax.checkpoint_policies.dots_saveable),
        (nn.relu6, jax.checkpoint_policies.save_only_these_names("a")),
    ],
)
def test_unjitted_gradients_compile_once_with_jaxs_own_rules(act, remat):
    deep = Repeat(Sequential([nn.Dense(3), act]), 2, remat)
    variables = deep.init(KEY, X)
    grad = jax.grad(lambda v: deep.apply(v, X).sum())
    grad(variables)
    with no_compiles():
        ours = grad(variables)
    assert_same(ours, jax.jit(grad)(variables))


def test_gradients_with_a_users_rule_keep_no_program():
    f = jax.custom_jvp(lambda x: x * 1)
    f.defjvps(lambda t, result, x: t * 2)
    grad = jax.grad(lambda x: Repeat(Sequential([f]), 2).apply({}, x))

    def programs_after(steps):
        assert [grad(1.0) for _ in range(steps)] == [4] * steps
        gc.collect()
        return live_programs()

    assert programs_after(2) == programs_after(3)


def lowered_gradient(n, remat=False):
    deep, x = Repeat(Block(), n, remat), jnp.ones((512, 3))
    variables = jax.eval_shape(deep.init, KEY, x)
    return jax.jit(jax.grad(lambda v: deep.apply(v, x).sum())).lower(variables)


def test_program_size_is_flat_and_remat_saves_memory():
    assert len({lowered_gradient(n).as_text().count("\n") for n in (4, 96, 320)}) == 1
    plain, remat = (
        lowered_gradient(96, flag).compile().memory_analysis().temp_size_in_bytes
        for flag in (False, True)
    )
    assert remat < plain / 1.5


def test_errors():
    class Widen(nn.Module):
        def __call__(self, carry):
            return {"h": carry["h"].astype(jnp.float16)}

    with pytest.raises(TypeError, match=r"carry\['h'\] from float32\[4,3\] to float16\[4,3\]"):
        Repeat(Widen(), 2).init(KEY, {"h": X})
    with pytest.raises(TypeError, match=r"carry from float32\[4,3\] to float32\[4,5\]"):
        Repeat(nn.Dense(5), 2).init(KEY, X)
    with pytest.raises(ValueError, match="n=3"):
        Repeat(Block(), 3).apply(Repeat(Block(), 2).init(KEY, X), X)
    with pytest.raises(ValueError, match="n must be"):
        Repeat(Block(), 0)
    with pytest.raises(TypeError, match="instance"):
        Repeat(Block, 2)
    with pytest.raises(ValueError, match="Layer 1 differs"):
        stack_layers(Sequential([nn.Dense(3), nn.Dense(2)]).init(KEY, X))
    with pytest.raises(ValueError, match="no Repeat"):
        unstack_layers({"params": {"w": X}})


def test_linen_intercepts_each_of_its_methods():
    class Identity(nn.Module):
        def __call__(self, x):
            return x

        inverse = __call__

    def note(method, args, kwargs, context):
        if isinstance(context.module, Repeat):
            seen.append(context.method_name)
        return method(*args, **kwargs)

    seen, deep, x = [], Repeat(Identity(), 2).bind({}), jnp.ones(1)
    with nn.intercept_methods(note):
        deep(x), deep.inverse(x), deep.in_order("inverse", x), deep.in_reverse("inverse", x)
    assert [name for name in seen if name != "setup"] == [
        "__call__",
        "inverse",
        "in_order",
        "in_reverse",
    ]
