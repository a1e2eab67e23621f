"""One optimizer step, as a pure function of arrays."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from safetrain._jax.jaxprs import AnyJaxpr
from safetrain._training.carried import all_finite, in_space, like, select
from safetrain._training.loss import Loss, traced_once
from safetrain._training.model import Model, Numbered
from safetrain._training.optimizer import Optimizer
from safetrain._training.window import WeightFn, Window, mean_over
from safetrain.errors import InvalidArgumentError


class Carry(NamedTuple):
    """All that changes from step to step, and the key that each step's own is derived from.

    Attributes:
        trainable: The arrays that `Model.trained` numbers.
        rest: The model's other arrays, except those that are frozen.
    """

    trainable: list[Any]
    rest: Numbered
    opt_state: Any
    step: Any
    key_data: Any

    def flattened(self) -> tuple["Carry", PyTreeDef]:
        """This carry with a list of leaves as `opt_state`, and that state's structure."""
        leaves, opt_tree = jax.tree.flatten(self.opt_state)
        return self._replace(opt_state=leaves), opt_tree


class Report(NamedTuple):
    """A step's metrics, and what they are a mean over. None stands for its rows."""

    metrics: dict[str, Any]  # On the device, or fetched.
    weight: Any


class LossTrace(NamedTuple):
    """The loss for batches of one shape.

    Attributes:
        metrics: The shape of each.
        changes: The numbers of the arrays that it replaces.
    """

    jaxpr: AnyJaxpr
    metrics: dict[str, tuple[int, ...]]
    changes: list[int]


class OnNan(enum.Enum):
    """How a step that is not finite is kept from the state.

    Attributes:
        BRANCH: Its update is skipped. That needs no second copy of the state.
        SELECT: Its update is computed and dropped. No control flow depends on a value.
        REPLAY: It is applied, and the caller goes back to an earlier state. No update then waits
            for all gradients, after which XLA would spread them over threads: slow for small ones.
    """

    BRANCH, SELECT, REPLAY = enum.auto(), enum.auto(), enum.auto()


class FrozenArraysChange(Exception):
    """The loss replaces arrays that `wrt` leaves out, as BatchNorm does. They must be carried."""

    def __init__(self, numbers: list[int]) -> None:
        self.numbers = numbers


def check_functions(loss_fn: Any, tx: Any) -> None:
    if not callable(loss_fn):
        raise InvalidArgumentError(
            f"loss_fn is a {type(loss_fn).__name__}. Pass a function of (params, batch)."
        )
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise InvalidArgumentError(
            f"tx is a {type(tx).__name__}, without `init` and `update`. Pass an optimizer, such "
            "as optax.adam(1e-3)."
        )


class Objective:
    """The user's loss and optimizer, for one model.

    The loss is traced once for each batch shape, and the optimizer once, whatever loops are built
    around them.

    Attributes:
        checks_gradients: Whether a step needs finite gradients, as well as a finite loss.
    """

    def __init__(
        self, loss_fn: Callable[..., Any], tx: Any, model: Model, weight_fn: WeightFn | None = None
    ) -> None:
        self.model, self.loss = model, Loss(loss_fn, model)
        self.optimizer, self.checks_gradients = Optimizer(tx, model.tree), True
        self._gradient = traced_once(self.loss.gradient, self.loss.name)
        self._validate = traced_once(self.loss.validate, self.loss.name)
        self._weight_fn = weight_fn and traced_once(weight_fn, "weight_fn")

    def step(
        self,
        carry: Carry,
        frozen: Numbered,
        window: Window,
        opt_tree: PyTreeDef,
        ok: Any = None,
        on_nan: OnNan = OnNan.BRANCH,
    ) -> tuple[Carry, Report, Any]:
        """The next carry, the window's report, and whether the step is good.

        Args:
            carry: With the optimizer's state as a list of leaves. That state has the model's static
                fields, which JAX would keep if they went through a loop or a branch.
            opt_tree: The structure of that state.
            ok: If given, the step is good only if this is true and its loss and gradients finite.
        """
        model, arrays, key = self.model, self._arrays(carry, frozen), self._key(carry, 0)
        if self.optimizer.trace is None:
            trained = [arrays[i] for i in model.trained]
            self.optimizer.examine(trained, opt_tree.unflatten(carry.opt_state))
        mean = functools.partial(mean_over, window=window, key=key, weight_fn=self._weight_fn)
        step = self._step(carry)
        changes, (metrics, grads), weight = mean(functools.partial(self._gradient, step), arrays)
        if thawed := [i for i in changes if i in frozen]:
            raise FrozenArraysChange(thawed)
        loss = metrics["loss"]

        def value_fn(trainable: list[Any]) -> Any:
            def value(arrays: Numbered, batch: Any, key: Any) -> Any:
                loss, (changes, _) = self.loss.call(step, arrays, batch, key)
                return changes, loss

            return mean(value, arrays | model.numbered(trainable))[1]

        def advance(carry: Carry) -> Carry:
            # From `carry` where possible: a branch updates in place only what it is passed.
            own = self._arrays(carry, {}) | changes
            trained, state = [own[i] for i in model.trained], opt_tree.unflatten(carry.opt_state)
            trainable, state = self.optimizer.step(grads, loss, state, trained, value_fn)
            rest = {i: own[i] for i in carry.rest}
            trainable, rest = like((trainable, rest), carry[:2], "params")
            return Carry(trainable, rest, jax.tree.leaves(state), carry.step + 1, carry.key_data)

        report = Report(metrics, weight)
        if ok is None:
            return advance(carry), report, True
        ok &= all_finite((loss, grads) if self.checks_gradients else loss)
        if on_nan is OnNan.REPLAY:
            return advance(carry), report, ok
        if on_nan is OnNan.SELECT:
            return select(ok, advance(carry), carry), report, ok
        # The CPU runs a branch in place when the other is the identity, but copies what it selects.
        return jax.lax.cond(ok, advance, lambda carry: carry, carry), report, ok

    def evaluate(self, carry: Carry, frozen: Numbered, window: Window, index: Any) -> Report:
        """The report of validation window `index`. Its key is the same in every epoch."""
        key = self._key(carry._replace(step=index), 1)
        arrays = self._arrays(carry, frozen)
        validate = functools.partial(self._validate, self._step(carry))
        return Report(*mean_over(validate, arrays, window, key, self._weight_fn)[1:])

    def loss_of(self, carry: Carry, frozen: Numbered, batch: Any) -> Any:
        arrays = self._arrays(carry, frozen)
        return self.loss.call(self._step(carry), arrays, batch, self._key(carry, 0))[0]

    def trace(self, carry: Carry, frozen: Numbered, batch: Any, train: bool) -> LossTrace:
        """What is computed from `batch` in training, with the gradient, or else in validation."""

        def of_batch(carry: Carry, frozen: Numbered, batch: Any) -> Any:
            arguments = self._step(carry), self._arrays(carry, frozen), batch, self._key(carry, 0)
            changes, values = (self._gradient if train else self._validate)(*arguments)
            metrics, grads = values if train else (values, None)
            return changes, metrics, grads, self._weight_fn and self._weight_fn(batch)

        jaxpr, (changes, metrics, *_) = jax.make_jaxpr(of_batch, return_shape=True)(
            carry._replace(opt_state=None), frozen, batch
        )
        return LossTrace(jaxpr, {name: x.shape for name, x in metrics.items()}, sorted(changes))

    def _step(self, carry: Carry) -> jax.Array | None:
        return carry.step if "step" in self.loss.extras else None

    def _arrays(self, carry: Carry, frozen: Numbered) -> Numbered:
        carried = self.model.numbered(carry.trainable) | carry.rest
        return frozen | {i: in_space(array) for i, array in carried.items()}

    def _key(self, carry: Carry, stream: int) -> jax.Array | None:
        if "key" not in self.loss.extras:
            return None
        key = jax.random.wrap_key_data(carry.key_data)
        return jax.random.fold_in(jax.random.fold_in(key, stream), carry.step)
