"""The user's loss and its metrics, as pure functions of a model's arrays."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from safetrain._compile import policies
from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.function_state import FunctionState
from safetrain._guard.guard import EscapeGuard
from safetrain._models.form import in_eval_mode
from safetrain._training.carried import cast_to_carry_types
from safetrain._training.model import Model, Numbered
from safetrain._training.user_functions import LossFn, asked_for
from safetrain._types import Function, PyTree
from safetrain.errors import InvalidArgumentError

Metrics = dict[str, jax.Array]
Measure = Callable[[PyTree], Metrics]
"""Computes the metrics of a batch."""

Extra = jax.Array | None
"""The step or the key, which is None unless the loss asks for it."""

BatchResult = tuple[Numbered, PyTree]
"""The arrays of the model that a function replaced, and the values that it computed."""


class Loss:
    """The user's loss for one model.

    Its methods take the steps so far, all arrays of the model, a batch and a PRNG key. `changes` in
    their results are the arrays that `loss_fn` replaced, as BatchNorm replaces its statistics.

    Attributes:
        extras: Which of `key`, `state`, `step` and `train` the user's function asks for.
    """

    def __init__(self, loss_fn: LossFn, model: Model) -> None:
        self.name = getattr(loss_fn, "__name__", "loss_fn")
        self.extras = asked_for(loss_fn, 2, ("key", "state", "step"), flags=("train",))
        self._loss_fn, self._model = loss_fn, model
        self._in_training, self._in_validation = _MetricShapes(), _MetricShapes()

    def gradient(self, step: Extra, arrays: Numbered, batch: PyTree, key: Extra) -> BatchResult:
        """`changes, (metrics, gradients)`."""

        def of_trainable(trainable: list[jax.Array]) -> tuple[ArrayLike, BatchResult]:
            return self.call(step, arrays | self._model.numbered(trainable), batch, key)

        def measure(batch: PyTree) -> Metrics:
            return self.call(step, arrays, batch, key)[1][1]

        trainable = [arrays[i] for i in self._model.trained]
        grads, (changes, metrics) = jax.grad(of_trainable, has_aux=True)(trainable)
        return changes, (self._in_training.reduce(metrics, batch, measure), ascent(grads))

    def validate(self, step: Extra, arrays: Numbered, batch: PyTree, key: Extra) -> BatchResult:
        """`changes, metrics`, in eval mode, where there are no changes."""

        def measure(batch: PyTree) -> Metrics:
            return self.call(step, arrays, batch, key, train=False)[1][1]

        return {}, self._in_validation.reduce(measure(batch), batch, measure)

    def call(
        self, step: Extra, arrays: Numbered, batch: PyTree, key: Extra, train: bool = True
    ) -> tuple[ArrayLike, BatchResult]:
        """`loss, (changes, metrics)`, as `jax.grad` takes them with `has_aux`."""
        model = self._model
        params, state = model.join(arrays)
        if not train:
            params, state = in_eval_mode((params, state))
        offered = {"key": key, "state": state, "step": step, "train": train}
        extras = {name: offered[name] for name in self.extras}
        result: Any = self._loss_fn(params, batch, **extras)
        loss, *others = result if isinstance(result, tuple) and result else (result,)
        _check_loss(loss)
        if model.has_state and not others:
            raise InvalidArgumentError(
                "model_state was given, so loss_fn(params, batch, state) must return "
                "(loss, new_state) or (loss, new_state, metrics). It returned the loss alone."
            )
        new_state, changes = others.pop(0) if model.has_state else None, {}
        if train:
            for i, array in model.changes(params, arrays).items():
                changes[i] = cast_to_carry_types(array, arrays[i], "/".join(model.names[i]))
            new_state = cast_to_carry_types(new_state, model.state_of(arrays), "model_state")
            returned = zip(model.state, jax.tree.leaves(new_state), strict=True)
            changes |= {i: array for i, array in returned if array is not arrays[i]}
        return loss, (changes, _named_metrics(loss, others))


def traced_once(fn: Function, name: str) -> Function:
    """A part of a step, traced under guard once for each signature, however often it is used.

    Args:
        name: What errors call `fn`.
    """
    named = functools.partial(fn)
    vars(named).update(__name__=name, __qualname__=name)
    return Dispatcher(FunctionState(policies.STEP, guard=EscapeGuard())).bind(named)


def ascent(grads: PyTree) -> PyTree:
    """For a complex parameter, JAX's gradient is the conjugate of the direction of ascent."""
    return jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grads)


def _check_loss(loss: ArrayLike) -> None:
    is_number = isinstance(loss, jax.Array | float)
    if not is_number or jnp.ndim(loss) or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        got = f"shape {jnp.shape(loss)}, {jnp.result_type(loss)}" if is_number else repr(type(loss))
        raise InvalidArgumentError(
            f"loss_fn must return a real scalar loss, but returned {got}. Average over the "
            "batch, for example with jnp.mean."
        )


def _named_metrics(loss: jax.Array | float, others: list[object]) -> Metrics:
    """The loss and what was returned beside it, as float arrays with names such as `"a/b"`."""
    metrics = others[0] if others else {}
    if len(others) > 1 or not isinstance(metrics, dict) or "loss" in metrics:
        raise InvalidArgumentError(
            "What loss_fn returns beside the loss must be one dict of metrics, without the name "
            "'loss', such as (loss, {'accuracy': a}). To carry state, pass model_state."
        )
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): jnp.asarray(x).astype(float)
        for path, x in jax.tree.leaves_with_path({"loss": loss, **metrics})
    }


class _MetricShapes:
    """Averages the metrics that grow with the batch. Any other keeps its shape.

    One trace cannot tell them apart: a vector of 10 may be for 10 examples or for 10 classes. So
    when a metric is an array, the loss is traced once more, for a batch of twice the size.
    """

    def __init__(self) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {}

    def reduce(self, metrics: Metrics, batch: PyTree, measure: Measure) -> Metrics:
        """`metrics`, which is `measure(batch)`, with one shape for each name whatever the batch."""
        if new := {name: x for name, x in metrics.items() if x.ndim and name not in self._shapes}:
            growing = _growing(new, batch, measure)
            self._shapes |= {name: () if name in growing else x.shape for name, x in new.items()}
        for name, value in metrics.items():
            if (shape := self._shapes.setdefault(name, ())) and shape != value.shape:
                raise InvalidArgumentError(
                    f"The metric {name!r} has shape {shape} for one batch and {value.shape} for "
                    "another, so it has no mean. Reduce the axis that varies in loss_fn."
                )
        return {
            name: x.mean() if x.ndim and not self._shapes[name] else x
            for name, x in metrics.items()
        }


def _growing(metrics: Metrics, batch: PyTree, measure: Measure) -> set[str]:
    """The names of those `metrics` whose shape depends on the number of examples."""
    leaves, tree = jax.tree.flatten(batch, _is_step_state)
    lengths = [len(x) if getattr(x, "ndim", 0) else None for x in leaves]
    rows = next(filter(None, lengths), 0)

    def of_doubled_batch() -> Metrics:
        pairs = zip(leaves, lengths, strict=True)
        return measure(
            tree.unflatten([jnp.concatenate([x, x]) if n == rows else x for x, n in pairs])
        )

    with contextlib.suppress(Exception):  # The loss may be written for one batch size alone.
        doubled = jax.eval_shape(of_doubled_batch)
        return {name for name, x in metrics.items() if doubled[name].shape != x.shape}
    for name, value in metrics.items():
        if value.shape == (rows, rows):
            raise InvalidArgumentError(
                f"The metric {name!r} has shape {value.shape}, which could be one matrix or a row "
                f"for each of the {rows} examples, and loss_fn takes no other batch size that "
                "would tell. Return its mean, or flatten it to keep its elements."
            )
    return {name for name, x in metrics.items() if rows in x.shape}


def _is_step_state(node: object) -> bool:
    """The batch of a `train_step` may hold another model's state, which has no examples."""
    return isinstance(getattr(node, "model", None), Model)
