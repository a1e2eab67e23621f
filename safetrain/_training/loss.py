"""The user's loss, as pure functions of a model's arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.specialization import Policy
from safetrain._guard.guard import EscapeGuard
from safetrain._nnx.form import in_eval_mode
from safetrain._training.carried import like
from safetrain._training.keywords import asked_for
from safetrain._training.metrics import Metrics, MetricShapes, named_metrics
from safetrain._training.model import Model, Numbered
from safetrain.errors import InvalidArgumentError


class Loss:
    """The user's loss for one model.

    Attributes:
        extras: Which of `key`, `state`, `step` and `train` it asks for. A `key` or `step` that it
            does not ask for may be None.
    """

    def __init__(self, loss_fn: Callable[..., Any], model: Model) -> None:
        self.name = getattr(loss_fn, "__name__", "loss_fn")
        self.extras = asked_for(loss_fn, 2, ("key", "state", "step"), flags=("train",))
        self._loss_fn, self._model = loss_fn, model
        self._in_training, self._in_validation = MetricShapes(), MetricShapes()

    def gradient(self, step: Any, arrays: Numbered, batch: Any, key: Any) -> Any:
        """`changes, (metrics, gradients)`."""

        def of_trainable(trainable: list[Any]) -> Any:
            return self.call(step, arrays | self._model.numbered(trainable), batch, key)

        def measure(batch: Any) -> Metrics:
            return self.call(step, arrays, batch, key)[1][1]

        trainable = [arrays[i] for i in self._model.trained]
        grads, (changes, metrics) = jax.grad(of_trainable, has_aux=True)(trainable)
        return changes, (self._in_training.reduce(metrics, batch, measure), ascent(grads))

    def validate(self, step: Any, arrays: Numbered, batch: Any, key: Any) -> Any:
        """`{}, metrics`, in eval mode."""

        def measure(batch: Any) -> Metrics:
            return self.call(step, arrays, batch, key, train=False)[1][1]

        return {}, self._in_validation.reduce(measure(batch), batch, measure)

    def call(self, step: Any, arrays: Numbered, batch: Any, key: Any, train: bool = True) -> Any:
        """`loss, (changes, metrics)`. `changes` are arrays that it replaced, as BatchNorm does."""
        model = self._model
        params, state = model.join(arrays)
        if not train:
            params, state = in_eval_mode((params, state))
        offered = {"key": key, "state": state, "step": step, "train": train}
        result = self._loss_fn(params, batch, **{name: offered[name] for name in self.extras})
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
                changes[i] = like(array, arrays[i], "/".join(model.names[i]))
            new_state = like(new_state, model.state_of(arrays), "model_state")
            returned = zip(model.state, jax.tree.leaves(new_state), strict=True)
            changes |= {i: array for i, array in returned if array is not arrays[i]}
        return loss, (changes, named_metrics(loss, others))


def traced_once(fn: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A part of a step, traced under guard once for each signature, however often it is used.

    Args:
        name: What errors call it.
    """
    named = functools.partial(fn)
    vars(named).update(__name__=name, __qualname__=name)
    return Dispatcher(Policy(), EscapeGuard()).bind(named)


def ascent(grads: Any) -> Any:
    """For a complex parameter, JAX's gradient is the conjugate of the direction of ascent."""
    return jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grads)


def _check_loss(loss: Any) -> None:
    is_number = isinstance(loss, jax.Array | float)
    if not is_number or jnp.ndim(loss) or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        got = f"shape {jnp.shape(loss)}, {jnp.result_type(loss)}" if is_number else repr(type(loss))
        raise InvalidArgumentError(
            f"loss_fn must return a real scalar loss, but returned {got}. Average over the "
            "batch, for example with jnp.mean."
        )
