"""The defaults and errors of training, and the `StepState` pickles of released versions."""

import pickle
from pathlib import Path

import jax
import optax
import pytest

import safetrain
from safetrain import InvalidArgumentError, fit
from tests.probes import assert_same
from tests.training.common import ONES, distance


def test_a_fit_has_one_epoch_unless_it_is_given_steps():
    call = distance, 0.0, optax.sgd(0.25), ONES
    assert (fit(*call).steps, fit(*call, None).steps, fit(*call, steps=3).steps) == (1, 1, 3)
    with pytest.raises(InvalidArgumentError, match="both given"):
        fit(*call, epochs=1, steps=3)


def test_a_released_step_state_goes_on():
    """The pickle holds the state after one call of this step, from commit 9f41532 on jax 0.10.2."""
    loss = lambda params, batch: distance(params["w"] * params["scale"], batch)
    step = safetrain.train_step(loss, optax.sgd(0.25, 0.5), wrt={"w": True, "scale": False})
    loaded = pickle.loads(Path(__file__).with_name("step_state_9f41532.pickle").read_bytes())
    built, _ = step(step.init({"w": 0.0, "scale": 1.0}), ONES)
    assert_same(*(step(state, ONES)[0].params for state in (loaded, built)))


@pytest.mark.parametrize("wrap", [lambda update: update, jax.jit], ids=["plain", "jitted"])
def test_keywords_that_an_update_refuses_are_withdrawn(wrap):
    """Python and JAX tell which only in the text of their errors."""

    def update(grads, state, params, *, value):
        return -grads * value, state

    tx = optax.GradientTransformation(lambda params: (), wrap(update))
    assert fit(distance, 0.5, tx, ONES).params == 0.75
