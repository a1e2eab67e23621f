"""One optimizer step, as a pure function of arrays."""

import contextlib
import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from safetrain._jax.jaxprs import AnyJaxpr
from safetrain._training.carried import cast_to_carry_types, in_space, select
from safetrain._training.loss import BatchResult, Extra, Loss, Metrics, traced_once
from safetrain._training.model import Model, Numbered
from safetrain._training.optimizer import TracedOptimizer
from safetrain._training.products import Products
from safetrain._training.user_functions import LossFn, WeightFn
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError

Window = list[PyTree]
"""The batches of one optimizer step. Each item stacks batches of one shape on a leading axis."""


class Carry(NamedTuple):
    """All that changes from step to step, and the key that each step's own is derived from.

    Attributes:
        trainable: The arrays that `Model.trained` numbers.
        rest: The model's other arrays, except those that are frozen.
    """

    trainable: list[jax.Array]
    rest: Numbered
    opt_state: PyTree
    step: jax.Array
    key_data: jax.Array

    def flattened(self) -> tuple["Carry", PyTreeDef]:
        """This carry with a list of leaves as `opt_state`, and that state's structure."""
        leaves, opt_tree = jax.tree.flatten(self.opt_state)
        return self._replace(opt_state=leaves), opt_tree


class Report(NamedTuple):
    """A step's metrics, and the weight that `weight_fn` gives its batches, if there is one."""

    metrics: Metrics
    weight: jax.Array | None


class LossTrace(NamedTuple):
    """The loss for batches of one shape.

    Attributes:
        metrics: The shape of each metric.
        changes: The numbers of the arrays that the loss replaces.
    """

    jaxpr: AnyJaxpr
    metrics: dict[str, tuple[int, ...]]
    changes: list[int]


class OnNan(enum.Enum):
    """How a step that is not finite is kept from the state.

    Attributes:
        BRANCH: Its update is skipped. That needs no second copy of the state.
        BRANCH_ON_FACTORS: The same, and the gradients of wide layers are computed in the branch.
        SELECT: Its update is computed and dropped. No control flow depends on a value.
        REPLAY: Its update is applied, and the caller starts again from an earlier state. In the
            other modes all updates wait for the check of the gradients, and XLA then spreads them
            over threads, which is slow for a small model.
    """

    BRANCH, BRANCH_ON_FACTORS, SELECT, REPLAY = range(4)


class FrozenArraysChange(Exception):
    """The loss replaces arrays that `wrt` leaves out, as BatchNorm does. They must be carried."""

    def __init__(self, numbers: list[int]) -> None:
        self.numbers = numbers


class Objective:
    """The user's loss and optimizer, for one model.

    The loss is traced once for each batch shape, and the optimizer once, whatever loops are built
    around them.

    Args:
        checks_gradients: Whether a good step needs finite gradients, as well as a finite loss.
    """

    def __init__(
        self,
        loss_fn: LossFn,
        model: Model,
        optimizer: TracedOptimizer,
        weight_fn: WeightFn | None = None,
        checks_gradients: bool = True,
    ) -> None:
        self.model, self.loss = model, Loss(loss_fn, model)
        self._optimizer, self._checks_gradients = optimizer, checks_gradients
        self._gradient = traced_once(self.loss.gradient, self.loss.name)
        self._validate = traced_once(self.loss.validate, self.loss.name)
        self._weight_fn = weight_fn and traced_once(weight_fn, "weight_fn")

    def step(
        self,
        carry: Carry,
        frozen: Numbered,
        window: Window,
        opt_tree: PyTreeDef,
        ok: jax.Array | None = None,
        on_nan: OnNan = OnNan.BRANCH,
    ) -> tuple[Carry, Report, jax.Array | None]:
        """The next carry, the window's report, and the next `ok`.

        Args:
            carry: With the optimizer's state as a list of leaves. That state has the model's static
                fields, which JAX would keep if they went through a loop or a branch.
            opt_tree: The structure of that state.
            ok: Whether every step so far was finite. With None, this step is not checked.
        """
        model, arrays, key = self.model, self._arrays(carry, frozen), self._key(carry, 0)
        mean = functools.partial(_mean_over, window=window, key=key, weight_fn=self._weight_fn)
        step, products = self._step(carry), Products()
        gradient = functools.partial(self._gradient, step)
        with products.noting() if on_nan is OnNan.BRANCH_ON_FACTORS else contextlib.nullcontext():
            changes, (metrics, grads), weight = mean(gradient, arrays)
        if thawed := [i for i in changes if i in frozen]:
            raise FrozenArraysChange(thawed)
        loss = metrics["loss"]

        def value_fn(trainable: list[jax.Array]) -> jax.Array:
            def value(arrays: Numbered, batch: PyTree, key: Extra) -> BatchResult:
                loss, (changes, _) = self.loss.call(step, arrays, batch, key)
                return changes, loss

            return mean(value, arrays | model.numbered(trainable))[1]

        def advance(carry: Carry) -> Carry:
            # From `carry` where possible: a branch updates in place only what it is passed.
            own = self._arrays(carry, {}) | changes
            trained, state = [own[i] for i in model.trained], opt_tree.unflatten(carry.opt_state)
            here = products.computed_here(grads)
            trainable, state = self._optimizer.step(here, loss, state, trained, value_fn)
            rest = {i: own[i] for i in carry.rest}
            trainable, rest = cast_to_carry_types((trainable, rest), carry[:2], "params")
            return Carry(trainable, rest, jax.tree.leaves(state), carry.step + 1, carry.key_data)

        report = Report(metrics, weight)
        if ok is None:
            return advance(carry), report, None
        ok &= products.are_finite([loss, *grads] if self._checks_gradients else [loss])
        if on_nan is OnNan.REPLAY:
            return advance(carry), report, ok
        if on_nan is OnNan.SELECT:
            return select(ok, advance(carry), carry), report, ok
        # The CPU runs a branch in place when the other is the identity, but copies what it selects.
        return jax.lax.cond(ok, advance, lambda carry: carry, carry), report, ok

    def evaluate(self, carry: Carry, frozen: Numbered, window: Window, index: jax.Array) -> Report:
        """The report of validation window `index`. Its key is the same in every epoch."""
        key = self._key(carry._replace(step=index), 1)
        arrays = self._arrays(carry, frozen)
        validate = functools.partial(self._validate, self._step(carry))
        return Report(*_mean_over(validate, arrays, window, key, self._weight_fn)[1:])

    def loss_of(self, carry: Carry, frozen: Numbered, batch: PyTree) -> ArrayLike:
        arrays = self._arrays(carry, frozen)
        return self.loss.call(self._step(carry), arrays, batch, self._key(carry, 0))[0]

    def trace(self, carry: Carry, frozen: Numbered, batch: PyTree, train: bool = True) -> LossTrace:
        """What is computed from `batch` in training, with the gradient, or else in validation."""

        def of_batch(carry: Carry, frozen: Numbered, batch: PyTree) -> PyTree:
            arguments = self._step(carry), self._arrays(carry, frozen), batch, self._key(carry, 0)
            changes, values = (self._gradient if train else self._validate)(*arguments)
            metrics, grads = values if train else (values, None)
            return changes, metrics, grads, self._weight_fn and self._weight_fn(batch)

        jaxpr, (changes, metrics, *_) = jax.make_jaxpr(of_batch, return_shape=True)(
            carry._replace(opt_state=None), frozen, batch
        )
        return LossTrace(jaxpr, {name: x.shape for name, x in metrics.items()}, sorted(changes))

    def _step(self, carry: Carry) -> Extra:
        return carry.step if "step" in self.loss.extras else None

    def _arrays(self, carry: Carry, frozen: Numbered) -> Numbered:
        carried = self.model.numbered(carry.trainable) | carry.rest
        return frozen | {i: in_space(array) for i, array in carried.items()}

    def _key(self, carry: Carry, stream: int) -> Extra:
        """The key of this step, from `stream` 0 in training and 1 in validation."""
        if "key" not in self.loss.extras:
            return None
        key = jax.random.wrap_key_data(carry.key_data)
        return jax.random.fold_in(jax.random.fold_in(key, stream), carry.step)


def _mean_over(
    fn: Callable[[Numbered, PyTree, Extra], BatchResult],
    arrays: Numbered,
    window: Window,
    key: Extra,
    weight_fn: WeightFn | None,
) -> tuple[Numbered, PyTree, jax.Array | None]:
    """Average `fn(arrays, batch, key)` over the batches of `window`, as if they were one batch.

    Returns:
        The arrays that `fn` replaced, the weighted mean of its values, and the total weight. The
        weight is None without `weight_fn`, when batches count by their rows.
    """
    firsts = [jax.tree.map(lambda x: jax.lax.index_in_dim(x, 0, keepdims=False), g) for g in window]
    if len(window) == 1 and all(len(x) == 1 for x in jax.tree.leaves(window)):
        changes, values = fn(arrays, firsts[0], key)
        if weight_fn is None:
            return changes, values, None
        weight = _weight(weight_fn, firsts[0])
        return changes, jax.tree.map(lambda v: _counted(weight, v), values), weight

    shapes = [jax.tree.leaves(group)[0].shape[:2] for group in window]
    if weight_fn is None:
        weights = [jnp.full(count, rows, float) for count, rows in shapes]
    else:
        weights = [jax.lax.map(functools.partial(_weight, weight_fn), group) for group in window]
    total = jnp.asarray(sum(each.sum() for each in weights))
    outlines = [jax.eval_shape(functools.partial(fn), arrays, batch, key) for batch in firsts]
    changes, types = {i: arrays[i] for changed, _ in outlines for i in changed}, outlines[0][1]
    with jax.numpy_dtype_promotion("standard"):
        sums = jax.tree.map(
            lambda t: jnp.zeros(t.shape, jnp.promote_types(t.dtype, jnp.float32)), types
        )

    def add(carried: BatchResult, inputs: PyTree) -> tuple[BatchResult, None]:
        (changes, sums), (batch, key, share) = carried, inputs
        new, values = fn(arrays | changes, batch, key)

        def plus(total: jax.Array, value: jax.Array) -> jax.Array:
            value = value.astype(total.dtype) * share.astype(total.dtype)
            return total + (value if weight_fn is None else _counted(share, value))

        return (changes | new, jax.tree.map(plus, sums, values)), None

    for i, (group, weight) in enumerate(zip(window, weights, strict=True)):
        keys = None if key is None else jax.random.split(jax.random.fold_in(key, i), len(weight))
        shares = weight / jnp.where(total == 0, 1, total)
        changes, sums = jax.lax.scan(add, (changes, sums), (group, keys, shares))[0]
    means = jax.tree.map(lambda value, t: value.astype(t.dtype), sums, types)
    return changes, means, None if weight_fn is None else total


def _weight(weight_fn: WeightFn, batch: PyTree) -> jax.Array:
    """The batch's weight, or NaN for one that is negative or not finite."""
    try:
        weight = jnp.asarray(weight_fn(batch))
    except jax.errors.JAXTypeError as error:
        raise InvalidArgumentError(
            "weight_fn is compiled with the step, so it cannot use concrete values. Write it "
            "with jax.numpy, without float() or int()."
        ) from error
    if weight.ndim:
        raise InvalidArgumentError(
            f"weight_fn must return one number for the batch, but returned shape {weight.shape}. "
            "Sum it."
        )
    weight = weight.astype(float)
    return jnp.where((weight >= 0) & (weight < jnp.inf), weight, jnp.nan)


def _counted(weight: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, or zero where it has no weight: a mean over nothing is 0/0, and must not spread.

    A weight of NaN gives NaN, so that the step is not taken.
    """
    return jnp.where(weight > 0, value, weight.astype(value.dtype))
