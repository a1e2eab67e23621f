"""Run a program on upstream and on ours, and compare all that it sees.

A program is a function of `(lib, see)`. `lib` has the names that a user would swap, and
`see(call, *arrays)` records the outcome of `call()` and which of `arrays` it deleted.
"""

import types

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training import train_state

import safetrain
from tests.optional_nnx import nnx, our_nnx
from tests.probes import installed


class Unrolled(nn.Module):
    """What `Repeat` stands for, with its variables."""

    block: nn.Module
    n: int

    @nn.compact
    def __call__(self, x):
        step = lambda block, x: (block(x), None)
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        return nn.scan(step, length=self.n, **axes)(self.block, x)[0]


UPSTREAM = types.SimpleNamespace(
    jit=jax.jit,
    lax=jax.lax,
    optax=optax,
    nnx=nnx,
    TrainState=train_state.TrainState,
    Sequential=lambda layers: nn.Sequential(tuple(layers)),
    Repeat=Unrolled,
    nnx_repeat=lambda blocks: nnx.Sequential(*blocks),
)
OURS = types.SimpleNamespace(
    jit=safetrain.jit,
    lax=safetrain.lax,
    optax=safetrain.optax,
    nnx=our_nnx,
    TrainState=safetrain.TrainState,
    Sequential=safetrain.Sequential,
    Repeat=safetrain.Repeat,
    nnx_repeat=lambda blocks: our_nnx.Repeat(blocks, len(blocks)),
)
INSTALLED = "upstream's names, under safetrain.install()"
DEFAULT = OURS  # `--installed` changes it.


def _describe(leaf):
    """What must be equal, and the values that must be close."""
    if not isinstance(leaf, jax.Array):
        return (leaf, None) if not isinstance(leaf, np.ndarray) else (leaf.dtype, leaf.copy())
    aval, devices = jax.typeof(leaf), sorted(device.id for device in leaf.devices())
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return (aval.shape, aval.dtype, aval.weak_type, devices, leaf.committed), np.array(leaf)


def outcomes(program, lib):
    seen = []

    def see(call, *arrays):
        try:
            leaves, tree = jax.tree.flatten(call())
            outcome = str(tree), [_describe(leaf) for leaf in leaves]
        except Exception as error:
            outcome = error.with_traceback(None)
        seen.append((outcome, [array.is_deleted() for array in arrays]))

    program(lib, see)
    return seen


def outcomes_when_installed(program):
    with installed():
        return outcomes(program, types.SimpleNamespace(**{**vars(UPSTREAM), "jit": jax.jit}))


def assert_agree(program, ours=None, errors=None):
    """`errors` is how many of the outcomes are meant to be errors, if that is known."""
    expected, ours = outcomes(program, UPSTREAM), ours or DEFAULT
    found = outcomes_when_installed(program) if ours is INSTALLED else outcomes(program, ours)
    assert len(found) == len(expected) > 0
    raised = [outcome for outcome, _ in expected if isinstance(outcome, Exception)]
    assert errors is None or len(raised) == errors, raised
    for i, ((want, wanted_deleted), (got, deleted)) in enumerate(zip(expected, found, strict=True)):
        where = f"outcome {i}: upstream gave {want!r}, and we gave {got!r}"
        assert deleted == wanted_deleted, where
        if isinstance(want, Exception) or isinstance(got, Exception):
            assert isinstance(want, Exception) and isinstance(got, type(want)), where
            continue
        assert got[0] == want[0], where
        for (kind, values), (wanted_kind, wanted) in zip(got[1], want[1], strict=True):
            assert kind == wanted_kind, where
            if wanted is not None:
                np.testing.assert_allclose(values, wanted, rtol=1e-4, atol=1e-6, err_msg=where)
