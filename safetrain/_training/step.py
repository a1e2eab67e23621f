"""`safetrain.train_step`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from safetrain._compile.recompiles import Recompiles
from safetrain._compile.specialization import Policy
from safetrain._compile.statics import StaticDispatcher
from safetrain._guard.guard import EscapeGuard
from safetrain._training.device_state import DeviceState
from safetrain._training.model import Model, Numbered, split_model
from safetrain._training.objective import Carry, FrozenArraysChange, Objective, check_functions
from safetrain._training.placement import Placement, put
from safetrain.errors import InvalidArgumentError


class ConsumedArrayError(InvalidArgumentError, RuntimeError):
    """JAX raises a `ValueError` or a `RuntimeError` for a deleted array, and this is both."""


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["carry", "frozen"], meta_fields=["model"]
)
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
    frozen: Numbered = dataclasses.field(default_factory=dict, repr=False)

    @property
    def params(self) -> Any:
        """The parameters, in the form given to `init`. The next step consumes their arrays."""
        trainable = self.model.numbered(self.carry.trainable)
        return self.model.join(trainable, self.carry.rest, self.frozen)[0]

    @property
    def model_state(self) -> Any:
        return self.model.state_of(self.carry.rest)

    @property
    def opt_state(self) -> Any:
        return self.carry.opt_state

    @property
    def step(self) -> jax.Array:
        return self.carry.step


class TrainStep:
    """A compiled training step. Make one with `train_step`."""

    def __init__(self, loss_fn: Callable[..., Any], tx: Any, wrt: Any = None) -> None:
        check_functions(loss_fn, tx)
        self._objective, self._wrt = functools.partial(Objective, loss_fn, tx), wrt

        def train_step(model: Model, carry: Carry, frozen: Numbered, batch: Any) -> Any:
            window = [jax.tree.map(lambda x: x[None], batch)]
            carry, opt_tree = carry.flattened()
            carry, report, _ = Objective(loss_fn, tx, model).step(carry, frozen, window, opt_tree)
            return carry._replace(opt_state=opt_tree.unflatten(carry.opt_state)), report.metrics

        policy = Policy(
            {"static_argnums": 0, "donate_argnums": 1}, recompiles=Recompiles("train_step")
        )
        self._step = StaticDispatcher(policy, EscapeGuard()).bind(train_step)

    def init(
        self, params: Any, model_state: Any = None, *, seed: int = 0, opt_state: Any = None
    ) -> StepState:
        """The state at step 0. The caller's arrays are never donated. See `fit`'s arguments."""
        model, arrays = split_model(params, model_state, self._wrt)
        placement = Placement(arrays)
        first = DeviceState(self._objective(model), arrays, placement, seed, opt_state)
        carry, frozen = placement.on_given_mesh((first.carry, first.frozen))
        return StepState(carry, model, frozen)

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
        try:
            carry, metrics = self._step(state.model, state.carry, state.frozen, batch)
        except FrozenArraysChange as change:
            thawed = _thawed(state, change.numbers)
        except (RuntimeError, ValueError) as error:
            if "donate" in str(error) and _shares_arrays(state.carry, batch):
                raise ConsumedArrayError(
                    "batch holds arrays of state, which this step consumes. Pass copies of them, "
                    "or read them from the first argument of loss_fn."
                ) from error
            if "has been deleted" not in str(error):
                raise
            raise ConsumedArrayError(
                "This step reads an array that another step has consumed, such as the other "
                "network's parameters in a GAN. loss_fn is compiled once, and keeps the arrays "
                "that it closed over then. Pass the other's current state in the batch instead, "
                "as step(state, (batch, other_state)), and read its .params in loss_fn."
            ) from error
        else:
            return StepState(carry, state.model, state.frozen), metrics
        return self(thawed, batch)


def _shares_arrays(first: Any, second: Any) -> bool:
    return not set(map(id, jax.tree.leaves(first))).isdisjoint(map(id, jax.tree.leaves(second)))


def _thawed(state: StepState, numbers: list[int]) -> StepState:
    """`state`, carrying copies of these frozen arrays."""
    frozen, rest = dict(state.frozen), dict(state.carry.rest)
    for i in numbers:
        array = frozen.pop(i)
        is_traced = isinstance(array, jax.core.Tracer)
        rest[i] = array if is_traced else put(array, array.sharding if array.committed else None)
    return StepState(state.carry._replace(rest=rest), state.model, frozen)


def train_step(loss_fn: Callable[..., Any], tx: Any, *, wrt: Any = None) -> TrainStep:
    """`fit`'s step, for a loop of your own: compiled once, guarded, and donating its state.

    Args:
        loss_fn: As for `fit`.
        tx: Any Optax optimizer.
        wrt: As for `fit`.

    Examples:
        >>> import numpy as np, safetrain
        >>> loss_fn = lambda w, batch: ((w - batch) ** 2).mean()
        >>> step = safetrain.train_step(loss_fn, safetrain.optax.sgd(0.25))
        >>> state, metrics = step(step.init(0.0), np.ones(8))
        >>> float(state.params), float(metrics["loss"])
        (0.5, 1.0)
    """
    return TrainStep(loss_fn, tx, wrt)
