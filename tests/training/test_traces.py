"""A trace's digest sees every value, has no needless doubt, and is the same in another process."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from safetrain._training.checkpoints.traces import of_traces
from tests.probes import python

MESH = jax.sharding.Mesh(jax.devices("cpu")[:1], "x")
IMAGE = (1, 1, 4, 4)
# Each is a function of a 4 by 4 matrix, and of a number that changes what it computes.
PROGRAMS = {
    "scan": lambda x, n: lax.scan(lambda c, row: (c * row + n, c), x[0], x)[1],
    "while": lambda x, n: x * lax.while_loop(lambda i: i < n, lambda i: i + 1, 0),
    "switch": lambda x, n: lax.switch(x.argmax(), [jnp.sin, lambda y: y * n], x),
    "remat": lambda x, n: jax.checkpoint(
        lambda y: jnp.sin(y * n), policy=jax.checkpoint_policies.dots_saveable
    )(x),
    "rules": lambda x, n: jax.nn.relu(x) + jnp.logaddexp(x, n) + jnp.frexp(x)[0],
    "random": lambda x, n: x * jax.random.gamma(jax.random.key(n), 2.0, x.shape),
    "gather": lambda x, n: x.at[np.array([n])].add(1)[np.array([0, n])],
    "sort": lambda x, n: jnp.sort(x, n - 1) + lax.top_k(x, 1)[0] + jnp.cumsum(x, 0),
    "convolution": lambda x, n: lax.conv(x.reshape(IMAGE), x.reshape(IMAGE), (n, 1), "SAME"),
    "pooling": lambda x, n: lax.reduce_window(x, -np.inf, lax.max, (n, 2), (1, 1), "SAME"),
    "reduce": lambda x, n: x * lax.reduce(lax.stop_gradient(x), 0.0, lambda a, b: a + n * b, [0]),
    "linear algebra": lambda x, n: jnp.linalg.solve(x, x + n) + jnp.linalg.eigh(x)[0],
    "cg": lambda x, n: jax.scipy.sparse.linalg.cg(x, x[0], maxiter=n)[0],
    "fft": lambda x, n: abs(jnp.fft.fft(x, axis=n - 1)),
    "precision": lambda x, n: jnp.dot(x, x, precision=["default", "highest"][n - 1]),
    "attention": lambda x, n: jax.nn.dot_product_attention(*[x.reshape(1, 4, 1, 4)] * 3, scale=n),
    "ctc": lambda x, n: optax.ctc_loss(x[None], x[:1], np.array([[n]]), np.zeros((1, 1))),
    "shard_map": lambda x, n: jax.shard_map(
        lambda y: lax.psum(y * n, "x"), mesh=MESH, in_specs=jax.P("x"), out_specs=jax.P()
    )(x),
    "ref": lambda x, n: x * REFS[n][...],
    "print": lambda x, n: (jax.debug.print("{}", x), x * n)[1],
}
REFS = {n: jax.new_ref(jnp.float32(n)) for n in (1, 2)}


def digest(name, number):
    value = lambda x: PROGRAMS[name](x, number).sum()
    return of_traces([jax.make_jaxpr(f)(np.eye(4, dtype="f")) for f in (value, jax.grad(value))])


def digests():
    with jax.default_matmul_precision("highest"):
        return {name: digest(name, 1).value for name in PROGRAMS}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_digest_is_sure_and_tells_two_numbers_apart(name):
    first = digest(name, 1)
    assert first.doubt is None
    assert first == digest(name, 1) != digest(name, 2)


@pytest.mark.full
def test_another_process_has_the_same_digests():
    code = f"import json, {__name__} as tests; print(json.dumps(tests.digests()))"
    assert json.loads(python("-c", code).stdout) == digests()
