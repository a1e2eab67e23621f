"""`fit`'s contract, with the garbage collector off."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from safetrain import fit
from tests.optional_nnx import nnx
from tests.probes import assert_same, gc_off, live_bytes
from tests.training.common import DATA, X, Y, batches, loss, start


def interrupt(*args):
    raise KeyboardInterrupt


class Failing:
    def __iter__(self):
        yield from batches(8)
        raise OSError


ENDINGS = {
    "returns": {},
    "early stop": {"validation_data": DATA, "patience": 1},
    "checkpoints": {"checkpoint_dir": True},
    "interrupted": {"callback": interrupt},
    "loader fails": {"data": Failing(), "batch_size": None},
    "nan": {"data": (X * np.nan, Y)},
    "loss raises": {"loss_fn": lambda p, b: 1 / 0},
    "mesh": {"mesh": jax.sharding.Mesh(jax.devices("cpu"), "data"), "callback": interrupt},
}


@pytest.mark.parametrize("name", ENDINGS)
def test_nothing_is_left_but_the_result(name, tmp_path):
    params = start()

    def run(n):
        weights = np.ones(4, "f")
        objective = lambda p, b: loss(p, (b[0] * weights, b[1]))
        options = {"loss_fn": objective, "data": DATA, "batch_size": 8, **ENDINGS[name]}
        if "checkpoint_dir" in options:
            options["checkpoint_dir"] = tmp_path / str(n)
        try:
            return fit(params=params, tx=optax.adam(0.1), epochs=2, **options)
        except BaseException as error:
            return error

    run(0)
    with gc_off():
        before = live_bytes()
        outcome = run(1)
        failed = name not in ("returns", "early stop", "checkpoints")
        assert isinstance(outcome, BaseException) == failed, outcome
        assert live_bytes() == before + (0 if failed else 80)
        del outcome
        assert live_bytes() == before
    assert_same(params, start())


def test_the_probe_sees_a_kept_exception_hold_a_hand_written_fit():
    def by_hand():
        state = optax.adam(0.1).init(start())
        interrupt(state)

    with gc_off():
        before = live_bytes()
        with pytest.raises(KeyboardInterrupt) as kept:
            by_hand()
        assert kept.value is not None
        assert live_bytes() > before


def test_nnx_leaves_nothing_either():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    run = lambda: fit(
        lambda m, b: m(b[0]).var(), model, optax.adam(0.1), DATA, callback=lambda *_: None
    )
    run()
    with gc_off():
        before, result = live_bytes(), run()
        assert live_bytes() == before + 80
        del result
        assert live_bytes() == before


def test_the_result_refers_to_no_data_or_closure():
    with gc_off():
        before, data, captured = live_bytes(), X.copy(), jnp.ones(4) + 1
        objective = lambda p, x, captured=captured: ((jax.nn.relu(x @ p) * captured) ** 2).mean()
        refs = [weakref.ref(x) for x in (data, captured, objective)]
        result = fit(objective, np.eye(4, dtype="f"), optax.sgd(0.1), data, 1, 4, to_host=True)
        del data, captured, objective
        assert [ref() for ref in refs] == [None] * 3
        assert live_bytes() == before
    assert type(result.params) is np.ndarray


def test_tied_parameters_and_the_callers_hyperparameters_survive():
    tied, lr = jnp.ones(4), jnp.float32(0.1)
    objective = lambda p, b: (p[0] * p[1]).sum()

    for tx in (optax.inject_hyperparams(optax.sgd)(lr), optax.contrib.prodigy()):
        fit(objective, [tied, tied], tx, DATA, 2)
    assert (tied.tolist(), lr.is_deleted()) == ([1] * 4, False)
