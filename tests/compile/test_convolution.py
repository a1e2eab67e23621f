import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safetrain import Repeat
from safetrain._jax.convolution import with_loop_convolutions
from tests.probes import assert_same


@pytest.mark.full
@given(st.integers(1, 3), st.sampled_from([1, 2, 4]), st.booleans(), st.data())
def test_derivatives_are_jaxs(rank, groups, channels_first, data):
    small = st.tuples(*[st.integers(1, 2)] * rank)
    stride, lhs_dilation, rhs_dilation = (data.draw(small) for _ in range(3))
    space = "DHW"[-rank:]
    layout = (f"NC{space}", f"OI{space}") if channels_first else (f"N{space}C", f"{space}IO")
    sizes = {"N": 2, "C": 4, "O": 8, "I": 4 // groups}
    rng = np.random.default_rng(0)
    x, w = (
        rng.normal(size=[sizes.get(axis, side) for axis in spec]).astype("f")
        for spec, side in zip(layout, (5, 2), strict=True)
    )

    def theirs(x, w):
        y = jax.lax.conv_general_dilated(
            x, w, stride, [(1, 0)] * rank, lhs_dilation, rhs_dilation, (*layout, layout[0]), groups
        )
        return jnp.sin(y).mean()

    def derivatives(f):
        grad = jax.grad(f, (0, 1))
        run = lambda x, w: (jax.jvp(grad, (x, w), (x, w)), jax.vmap(grad, (None, 0))(x, w[None]))
        return jax.jit(run)(x, w)

    ours = lambda x, w: with_loop_convolutions(theirs, x, w)
    assert_same(derivatives(ours), derivatives(theirs), rtol=1e-3, atol=1e-5)


def gradient(model):
    x = jnp.ones((2, 6, 6, 4))
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    return jax.jit(jax.grad(lambda v: model.apply(v, x).sum())), variables


def convolutions(platform):
    fn, variables = gradient(Repeat(nn.remat(nn.Conv)(4, (3, 3)), 3))
    text = jax.export.export(fn, platforms=[platform])(variables).mlir_module()
    return set(re.findall(r"dim_numbers = (.*?), window", text))


def test_only_the_cpus_convolutions_are_transposed():
    assert convolutions("cpu") == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}
    plain = jax.grad(
        lambda x, w: nn.Conv(4, (3, 3), use_bias=False).apply({"params": {"kernel": w}}, x).var(),
        (0, 1),
    )
    text = jax.jit(plain).lower(jnp.ones((2, 6, 6, 4)), jnp.ones((3, 3, 4, 4))).as_text()
    assert convolutions("cuda") == set(re.findall(r"dim_numbers = (.*?), window", text))
