"""The user's loss, as pure functions of a model's arrays."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.specialization import Policy
from safetrain._guard.guard import EscapeGuard
from safetrain._nnx.form import in_eval_mode
from safetrain._training.carried import like
from safetrain._training.model import Model, Numbered
from safetrain.errors import InvalidArgumentError

Metrics = dict[str, Any]


class Loss:
    """The user's loss for one model.

    Attributes:
        takes_key: If not, each `key` may be None.
    """

    def __init__(self, loss_fn: Callable[..., Any], model: Model) -> None:
        self.name = getattr(loss_fn, "__name__", "loss_fn")
        self._loss_fn, self._model, self._keywords = loss_fn, model, _keywords(loss_fn)
        self.takes_key = "key" in self._keywords

    def gradient(self, arrays: Numbered, batch: Any, key: Any) -> Any:
        """`changes, (metrics, gradients)`."""

        def of_trainable(trainable: list[Any]) -> Any:
            return self.call(arrays | self._model.numbered(trainable), batch, key)

        trainable = [arrays[i] for i in self._model.trained]
        grads, (changes, metrics) = jax.grad(of_trainable, has_aux=True)(trainable)
        return changes, (metrics, ascent(grads))

    def validate(self, arrays: Numbered, batch: Any, key: Any) -> Any:
        """`{}, metrics`, in eval mode."""
        return self.call(arrays, batch, key, train=False)[1]

    def call(self, arrays: Numbered, batch: Any, key: Any, train: bool = True) -> Any:
        """`loss, (changes, metrics)`. `changes` are arrays that it replaced, as BatchNorm does."""
        model = self._model
        params, state = model.join(arrays)
        if not train:
            params, state = in_eval_mode((params, state))
        offered = {"key": key, "state": state, "train": train}
        result = self._loss_fn(params, batch, **{name: offered[name] for name in self._keywords})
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
            changes.update(zip(model.state, jax.tree.leaves(new_state), strict=True))
        return loss, (changes, _metrics(loss, others))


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


def _keywords(loss_fn: Callable[..., Any]) -> list[str]:
    """Which of `key`, `state` and `train` the loss asks for. `key=my_key` keeps its own."""
    try:
        parameters = list(inspect.signature(loss_fn).parameters.values())[2:]
    except (TypeError, ValueError):
        return []
    asked = [
        p.name
        for p in parameters
        if p.name == "train"
        or (p.name in ("key", "state") and (p.default is p.empty or p.default is None))
    ]
    return [name for name in asked if name not in _bound_keywords(loss_fn)]


def _bound_keywords(fn: Any) -> set[str]:
    """Those that a `functools.partial` has filled in, which a signature shows as mere defaults."""
    fn = inspect.unwrap(fn, stop=lambda each: isinstance(each, functools.partial))
    if not isinstance(fn, functools.partial):
        return set()
    inner = getattr(fn.func, "fun", fn.func)  # `jax.tree_util.Partial` wraps an inner partial.
    return {*fn.keywords, *_bound_keywords(inner)}


def _check_loss(loss: Any) -> None:
    is_number = isinstance(loss, jax.Array | float)
    if not is_number or jnp.ndim(loss) or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        got = f"shape {jnp.shape(loss)}, {jnp.result_type(loss)}" if is_number else repr(type(loss))
        raise InvalidArgumentError(
            f"loss_fn must return a real scalar loss, but returned {got}. Average over the "
            "batch, for example with jnp.mean."
        )


def _metrics(loss: Any, others: list[Any]) -> Metrics:
    metrics = others[0] if others else {}
    if len(others) > 1 or not isinstance(metrics, dict) or "loss" in metrics:
        raise InvalidArgumentError(
            "What loss_fn returns beside the loss must be one dict of metrics, without the name "
            "'loss', such as (loss, {'accuracy': a}). To carry state, pass model_state."
        )

    def mean(x: Any) -> Any:
        x = jnp.asarray(x).astype(float)
        return x.mean() if x.ndim else x

    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): mean(x)
        for path, x in jax.tree.leaves_with_path({"loss": loss, **metrics})
    }
