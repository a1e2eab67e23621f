"""`safetrain.train_step`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from safetrain._compile.specialization import Policy
from safetrain._compile.statics import StaticDispatcher
from safetrain._guard.guard import EscapeGuard
from safetrain._optimizers.initial_state import settled
from safetrain._support import check_count
from safetrain._training.model import Model
from safetrain._training.objective import Carry, Objective, check_functions
from safetrain._training.placement import Placement
from safetrain.errors import InvalidArgumentError


def first_carry(objective: Objective, arrays: Any, placement: Placement, seed: int) -> Carry:
    """The carry at step 0, in buffers of its own. `arrays` is `(trainable, rest)`."""
    check_count("seed", seed, least=0)
    key_data = np.asarray(jax.random.key_data(jax.random.key(seed)))
    with placement.active():
        trainable, rest, step, key_data = placement.copy_in((*arrays, np.int32(0), key_data))
        opt_state = objective.init(trainable)
        # An initial state may be the caller's own array, such as an injected learning rate. Those
        # are small, unlike the moments, which are not worth holding twice.
        opt_state = jax.tree.map(
            lambda leaf: placement.copy_in(leaf) if np.size(leaf) <= 1 << 16 else leaf, opt_state
        )
        opt_state = placement.adopt(settled(opt_state, trainable, arrays))
    return Carry(trainable, rest, opt_state, step, key_data)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["carry"], meta_fields=["model"])
@dataclasses.dataclass(frozen=True)
class StepState:
    """The state that `train_step` advances: a pytree, whose arrays each step consumes.

    Examples:
        >>> import safetrain
        >>> step = safetrain.train_step(lambda w, batch: w * w, safetrain.optax.sgd(0.1))
        >>> state = step.init(2.0)
        >>> int(state.step), float(state.params)
        (0, 2.0)
    """

    carry: Carry
    model: Model = dataclasses.field(repr=False)

    @property
    def params(self) -> Any:
        """The parameters, in the form given to `init`. The next step consumes their arrays."""
        return self.model.join(self.carry.trainable, self.carry.rest)[0]

    @property
    def model_state(self) -> Any:
        return self.model.join(self.carry.trainable, self.carry.rest)[1]

    @property
    def opt_state(self) -> Any:
        return self.carry.opt_state

    @property
    def step(self) -> jax.Array:
        return self.carry.step


class TrainStep:
    """A compiled training step. Make one with `train_step`."""

    def __init__(self, loss_fn: Callable[..., Any], tx: Any) -> None:
        check_functions(loss_fn, tx)
        self._objective = functools.partial(Objective, loss_fn, tx)

        def train_step(model: Model, carry: Carry, batch: Any) -> Any:
            window = [jax.tree.map(lambda x: x[None], batch)]
            return Objective(loss_fn, tx, model).step(carry, window)[:2]

        policy = Policy({"static_argnums": 0, "donate_argnums": 1})
        self._step = StaticDispatcher(policy, EscapeGuard()).bind(train_step)

    def init(self, params: Any, model_state: Any = None, *, seed: int = 0) -> StepState:
        """The state at step 0. It holds copies, so the caller's arrays are never donated."""
        model = Model(params, model_state)
        arrays = model.split(params, model_state)
        placement = Placement(arrays)
        carry = first_carry(self._objective(model), arrays, placement, seed)
        return StepState(placement.on_given_mesh(carry), model)

    def __call__(self, state: StepState, batch: Any) -> tuple[StepState, dict[str, jax.Array]]:
        """The next state, and the batch's `"loss"` and metrics."""
        if not isinstance(state, StepState):
            raise InvalidArgumentError(
                f"state is a {type(state).__name__}. Start with state = step.init(params), and "
                "then call state, metrics = step(state, batch)."
            )
        if not isinstance(state.step, jax.core.Tracer | np.ndarray) and state.step.is_deleted():
            raise InvalidArgumentError(
                "state was consumed by an earlier step. Use the state that step returned."
            )
        carry, metrics = self._step(state.model, state.carry, batch)
        return StepState(carry, state.model), metrics


def train_step(loss_fn: Callable[..., Any], tx: Any) -> TrainStep:
    """`fit`'s step, for a loop of your own: compiled once, guarded, and donating its state.

    Args:
        loss_fn: As for `fit`.
        tx: Any Optax optimizer.

    Examples:
        >>> import numpy as np, safetrain
        >>> loss_fn = lambda w, batch: ((w - batch) ** 2).mean()
        >>> step = safetrain.train_step(loss_fn, safetrain.optax.sgd(0.25))
        >>> state, metrics = step(step.init(0.0), np.ones(8))
        >>> float(state.params), float(metrics["loss"])
        (0.5, 1.0)
    """
    return TrainStep(loss_fn, tx)
