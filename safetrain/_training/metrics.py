"""The metrics that a loss returns: which have a value for each example, and which stay arrays."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from safetrain._training.model import Model
from safetrain.errors import InvalidArgumentError

Metrics = dict[str, jax.Array]


def named_metrics(loss: jax.Array | float, others: list[object]) -> Metrics:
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


class MetricShapes:
    """Averages the metrics that grow with the batch. Any other keeps its shape.

    One trace cannot tell them apart: a vector of 10 may be for 10 examples or for 10 classes. So
    when a metric is an array, the loss is traced once more, for a batch of twice the size.
    """

    def __init__(self) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {}

    def reduce(self, metrics: Metrics, batch: Any, measure: Callable[[Any], Metrics]) -> Metrics:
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


def _growing(metrics: Metrics, batch: Any, measure: Callable[[Any], Metrics]) -> set[str]:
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
