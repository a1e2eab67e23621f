"""`safetrain.train_step`."""

import copy
import dataclasses
import functools

import jax
import numpy as np

from safetrain._compile import policies
from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.function_state import FunctionState
from safetrain._compile.report.recompiles import Recompiles
from safetrain._compile.statics import StaticDispatcher
from safetrain._guard.guard import EscapeGuard
from safetrain._jax import errors
from safetrain._support import committed_sharding
from safetrain._training.carried import in_space
from safetrain._training.device_state import DeviceState
from safetrain._training.loss import Metrics
from safetrain._training.model import Model, Numbered, split_model
from safetrain._training.objective import Carry, FrozenArraysChange, Objective
from safetrain._training.optimizer import TracedOptimizer
from safetrain._training.placement import Placement, put
from safetrain._training.user_functions import LossFn, check_functions
from safetrain._types import OptaxOptimizer, PyTree
from safetrain.errors import InvalidArgumentError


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
    frozen: Numbered = dataclasses.field(repr=False)

    def __deepcopy__(self, memo: dict[int, object]) -> "StepState":
        """Copy the arrays alone if that is enough: Equinox keeps every module that it copies."""
        if self.model.is_immutable():
            return jax.tree.map(lambda array: copy.deepcopy(array, memo), self)
        return StepState(**copy.deepcopy(vars(self), memo))

    @property
    def params(self) -> PyTree:
        """The parameters, in the form given to `init`. The next step consumes their arrays."""
        trainable = self.model.numbered(self.carry.trainable)
        return self.model.join(trainable, self.carry.rest, self.frozen)[0]

    @property
    def model_state(self) -> PyTree:
        return self.model.state_of(self.carry.rest)

    @property
    def opt_state(self) -> PyTree:
        return self.carry.opt_state

    @property
    def step(self) -> jax.Array:
        return self.carry.step


class TrainStep:
    """A compiled training step. Make one with `train_step`."""

    def __init__(self, loss_fn: LossFn, tx: OptaxOptimizer, wrt: PyTree = None) -> None:
        check_functions(loss_fn, tx)
        self._tx, self._wrt = tx, wrt

        def train_step(
            model: Model, carry: Carry, frozen: Numbered, batch: PyTree
        ) -> tuple[Carry, Metrics]:
            window = [jax.tree.map(lambda x: x[None], batch)]
            trainable = list(map(in_space, carry.trainable))
            optimizer = TracedOptimizer(tx, model.tree, trainable, carry.opt_state)
            objective, (carry, opt_tree) = Objective(loss_fn, model, optimizer), carry.flattened()
            carry, report, _ = objective.step(carry, frozen, window, opt_tree)
            return carry._replace(opt_state=opt_tree.unflatten(carry.opt_state)), report.metrics

        options = {"static_argnums": 0, "donate_argnums": 1}
        state = FunctionState(
            policies.STEP, options, guard=EscapeGuard(), recompiles=Recompiles("train_step")
        )
        self._step = StaticDispatcher(state, Dispatcher).bind(train_step)

    def init(
        self, params: PyTree, model_state: PyTree = None, *, seed: int = 0, opt_state: PyTree = None
    ) -> StepState:
        """The state at step 0. The caller's arrays are never donated. See `fit`'s arguments."""
        model, arrays = split_model(params, model_state, self._wrt)
        placement = Placement(arrays)
        first = DeviceState(model, arrays, placement, self._tx, seed, opt_state)
        carry, frozen = placement.on_given_mesh((first.carry, first.frozen))
        return StepState(carry, model, frozen)

    def __call__(self, state: StepState, batch: PyTree) -> tuple[StepState, dict[str, jax.Array]]:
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
            if errors.is_about_donation(error) and _shares_arrays(state.carry, batch):
                raise InvalidArgumentError(
                    "batch holds arrays of state, which this step consumes. Pass copies of them, "
                    "or read them from the first argument of loss_fn."
                ) from error
            if not errors.is_about_a_deleted_array(error):
                raise
            raise InvalidArgumentError(
                "This step reads an array that another step has consumed, such as the other "
                "network's parameters in a GAN. loss_fn is compiled once, and keeps the arrays "
                "that it closed over then. Pass the other's current state in the batch instead, "
                "as step(state, (batch, other_state)), and read its .params in loss_fn."
            ) from error
        else:
            return StepState(carry, state.model, state.frozen), metrics
        return self(thawed, batch)


def _shares_arrays(first: PyTree, second: PyTree) -> bool:
    return not set(map(id, jax.tree.leaves(first))).isdisjoint(map(id, jax.tree.leaves(second)))


def _thawed(state: StepState, numbers: list[int]) -> StepState:
    """`state`, with copies of the frozen arrays of those `numbers` moved into its carry."""
    frozen, rest = dict(state.frozen), dict(state.carry.rest)
    for i in numbers:
        array = frozen.pop(i)
        is_traced = isinstance(array, jax.core.Tracer)
        rest[i] = array if is_traced else put(array, committed_sharding(array))
    return StepState(state.carry._replace(rest=rest), state.model, frozen)


def train_step(loss_fn: LossFn, tx: OptaxOptimizer, *, wrt: PyTree = None) -> TrainStep:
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
