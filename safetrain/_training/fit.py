"""`safetrain.fit`."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import jax

from safetrain._support import check_count
from safetrain._training.batches import Arrays, open_data
from safetrain._training.checkpoints import Checkpoints
from safetrain._training.engine import Engine
from safetrain._training.model import Model
from safetrain._training.objective import Objective, check_functions
from safetrain._training.placement import Placement
from safetrain._training.result import FitResult
from safetrain._training.run import Run
from safetrain._training.step import first_carry
from safetrain.errors import InvalidArgumentError


def fit(
    loss_fn: Callable[..., Any],
    params: Any,
    tx: Any,
    data: Any,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = True,
    *,
    seed: int = 0,
    model_state: Any = None,
    validation_data: Any = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    accumulate: int = 1,
    callback: Callable[[int, dict[str, float], Any], Any] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    mesh: jax.sharding.Mesh | None = None,
    batch_axis: str | tuple[str, ...] | None = None,
    prefetch: int = 2,
    to_host: bool = False,
    progress: bool | None = None,
) -> FitResult:
    """Train `params`, and leave nothing on the device but the result, however the call ends.

    The caller's arrays are never donated or changed. A second fit of the same shapes compiles
    nothing.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the batch's mean loss, or `(loss, metrics)` with
            a dict. It is also given `key` (new on each step), `train` (False in validation) and
            `state`, if it has parameters with those names.
        params: Any pytree, or an NNX module.
        tx: Any Optax optimizer. One that needs `value`, `value_fn` or the like is given it.
        data: A pytree of arrays with one row for each example, or an iterable of batches.
        epochs: The number of passes over `data`, counting those in a checkpoint.
        batch_size: For arrays; by default all rows are one batch. A short last batch is kept.
        shuffle: Whether to visit the rows of arrays in a new order in each epoch.
        seed: Determines that order, and every `key`.
        model_state: State that is carried and not trained, such as BatchNorm's. `loss_fn` then
            returns `(loss, new_state)` or `(loss, new_state, metrics)`.
        validation_data: Like `data`; evaluated after each epoch.
        patience: Stop after this many epochs without a better validation loss, and return the
            parameters of the best epoch.
        min_delta: By how much the validation loss must fall to count as better.
        accumulate: How many batches' gradients make one optimizer step.
        callback: `callback(epoch, metrics, params)`, after each epoch. Return True to stop.
        checkpoint_dir: Save here after each epoch, and resume from here if there is a checkpoint.
        checkpoint_every: Also save after every this many steps of an epoch.
        mesh: Split each batch over this mesh. Sharded parameters stay sharded. With several
            processes, each makes the same call with the same data.
        batch_axis: The mesh axis to split over; by default "data", "batch" or the first.
        prefetch: How many dispatches may be waiting on the device.
        to_host: Return NumPy arrays, and so leave nothing at all on the device.
        progress: Whether to show a bar. By default, only on a terminal.

    Raises:
        NonFiniteLossError: The loss or its gradient became NaN or infinite.
        CheckpointError: `checkpoint_dir` belongs to another run.

    Examples:
        >>> import numpy as np, safetrain
        >>> loss_fn = lambda w, batch: ((w - batch) ** 2).mean()
        >>> result = safetrain.fit(loss_fn, 0.0, safetrain.optax.sgd(0.25), np.ones(8), epochs=3)
        >>> result.history["loss"]
        [1.0, 0.25, 0.0625]
    """
    check_functions(loss_fn, tx)
    check_count("epochs", epochs)
    check_count("accumulate", accumulate)
    check_count("prefetch", prefetch, least=0)
    _check_dependent("patience", patience, 0, "validation_data", validation_data)
    _check_dependent("checkpoint_every", checkpoint_every, 1, "checkpoint_dir", checkpoint_dir)
    if callback is not None and not callable(callback):
        raise InvalidArgumentError("callback must be a function of (epoch, metrics, params).")
    training, validation = open_data(data, "data", batch_size, accumulate, epochs), None
    if validation_data is not None:
        validation = open_data(validation_data, "validation_data", batch_size, 1, epochs)
    if batch_size and not isinstance(training, Arrays) and not isinstance(validation, Arrays):
        raise InvalidArgumentError(
            "batch_size was given, but data is an iterable that makes its own batches. Leave "
            "batch_size out, or pass the data as a tuple or dict of arrays."
        )
    model = Model(params, model_state)
    arrays = model.split(params, model_state)
    placement = Placement(arrays, mesh, batch_axis)
    if mesh is not None and batch_size and batch_size % placement.batch_shards:
        raise InvalidArgumentError(
            f"batch_size={batch_size} cannot be split over {placement.batch_shards} devices. "
            "Choose a multiple of that."
        )
    checkpoints = None
    if checkpoint_dir is not None:
        settings = {
            "seed": int(seed),
            "shuffle": bool(shuffle),
            "batch_size": batch_size and int(batch_size),
            "accumulate": int(accumulate),
            "the number of examples": training.examples,
            "validation": validation is not None,
            "early stopping": patience is not None,
        }
        checkpoints = Checkpoints(checkpoint_dir, settings)

    objective, engine, handled = Objective(loss_fn, tx, model), None, sys.exception()
    try:
        engine = Engine(
            objective, placement, first_carry(objective, arrays, placement, seed), prefetch
        )
        run = Run(
            *(engine, model, placement, arrays, training, validation, epochs),
            *(seed if shuffle else None, patience, min_delta, callback),
            *(checkpoints, checkpoint_every),
        )
        run.resume()
        run.train(progress)
        return run.result(to_host)
    except BaseException as error:
        _clear_frames(error, handled)
        raise
    finally:
        if engine is not None:
            engine.release()


def _check_dependent(name: str, count: Any, least: int, needs: str, needed: Any) -> None:
    if count is not None:
        check_count(name, count, least)
        if needed is None:
            raise InvalidArgumentError(f"{name} was given without {needs}. Pass both, or neither.")


def _clear_frames(error: BaseException | None, outer: BaseException | None) -> None:
    """Drop the locals of the finished frames that `error` keeps; its traceback still prints."""
    seen = {id(outer), id(None)}
    errors: list[Any] = [error]
    while errors:
        error = errors.pop()
        if error is None or id(error) in seen:
            continue
        seen.add(id(error))
        errors += error.__cause__, error.__context__
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # JAX hides its frames from a traceback, but the visible ones still lead back to them.
            with contextlib.suppress(RuntimeError):  # Raised at the first frame still running.
                link: Any = frame
                while link is not None:
                    link.clear()
                    link = link.f_back
