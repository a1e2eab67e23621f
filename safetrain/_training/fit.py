"""`safetrain.fit`."""

import contextlib
import functools
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Literal

import jax

from safetrain import _heap
from safetrain._support import check_count
from safetrain._training.arrays import ArrayData
from safetrain._training.data import Data, open_data, refuse_ambiguous_list, refusing_several_sets
from safetrain._training.device_state import DeviceState
from safetrain._training.engine import Engine
from safetrain._training.loader import LoaderData
from safetrain._training.model import split_model
from safetrain._training.objective import Objective
from safetrain._training.placement import Placement
from safetrain._training.plan import Plan
from safetrain._training.products import factored_bytes
from safetrain._training.result import FitResult
from safetrain._training.run import FitRun
from safetrain._training.user_functions import Callback, LossFn, WeightFn, check_functions
from safetrain._types import OptaxOptimizer, PyTree
from safetrain.errors import InvalidArgumentError

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def fit(
    loss_fn: LossFn,
    params: PyTree,
    tx: OptaxOptimizer,
    data: PyTree | Iterable[PyTree],
    epochs: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    *,
    steps: int | None = None,
    eval_every: int | None = None,
    drop_last: bool = False,
    seed: int = 0,
    wrt: PyTree = None,
    weight_fn: WeightFn | None = None,
    model_state: PyTree = None,
    opt_state: PyTree = None,
    keep_opt_state: bool = False,
    validation_data: PyTree | Iterable[PyTree] = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    monitor: str = "val_loss",
    mode: Literal["min", "max"] | None = None,
    accumulate: int = 1,
    callback: Callback | None = None,
    on_step: Callable[[int, dict[str, Any]], object] | None = None,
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
            a dict. It is also given `key` (new on each step), `train` (False in validation),
            `step` (the steps taken so far) and `state`, if it has parameters with those names.
        params: An NNX module, or any pytree, which may hold modules.
        tx: Any Optax optimizer. One that needs `value`, `value_fn` or the like is given it.
        data: A pytree of arrays with one row for each example, or an iterable of batches.
        epochs: The number of passes over `data`, counting those in a checkpoint. By default 1,
            unless `steps` is given.
        batch_size: For arrays; by default all rows are one batch.
        shuffle: Whether to visit the rows of arrays in a new order in each epoch.
        steps: In place of `epochs`, the number of optimizer steps, counting those in a checkpoint.
            `data` may be endless, and is repeated if it is not.
        eval_every: Make an entry in the history after every this many steps, not after each epoch.
        drop_last: Leave out each epoch's short last batch of `data`, and so spare its program.
        seed: Determines the order of the rows, and every `key`.
        wrt: What to train: an NNX filter, or a tree of bools that is a prefix of `params`. The
            other arrays are frozen: the result shares them with `params`.
        weight_fn: `weight_fn(batch)` returns what the loss is a mean over, such as the number of
            unmasked tokens. By default, the batch's rows.
        model_state: State that is carried and not trained, such as BatchNorm's. `loss_fn` then
            returns `(loss, new_state)` or `(loss, new_state, metrics)`.
        opt_state: The optimizer's state to start from, such as an earlier result's.
        keep_opt_state: Return the optimizer's state too.
        validation_data: Like `data`; evaluated for each entry in the history.
        patience: Stop after this many entries without a better value of `monitor`, and return the
            parameters of the best.
        min_delta: By how much that value must change to count as better.
        monitor: The name in the history that `patience` watches, such as "val_acc".
        mode: "max" if higher is better, and "min" if lower is. It may be left out for a loss.
        accumulate: How many batches' gradients make one optimizer step.
        callback: `callback(index, metrics, params)`, after each entry. Return True to stop. It is
            also given `model_state` and `opt_state`, if it has parameters with those names.
        on_step: `on_step(step, metrics)`, for each step in order, counting from 1. It runs a
            little behind the device, which does not wait for it.
        checkpoint_dir: Save here after each entry and on Ctrl-C, and resume from here.
        checkpoint_every: Also save after every this many steps.
        mesh: Split each batch over this mesh. Sharded parameters stay sharded. With several
            processes, each makes the same call with the same data.
        batch_axis: The mesh axis to split over; by default "data", "batch" or the first.
        prefetch: How many dispatches may be waiting on the device.
        to_host: Return NumPy arrays, and so leave nothing at all on the device.
        progress: Whether to show a bar. By default, only on a terminal.

    Raises:
        NonFiniteLossError: The loss or its gradient became NaN or infinite.
        CheckpointError: `checkpoint_dir` cannot be used, belongs to another run, or holds a
            finished run that cannot be proved to be this call's.

    Examples:
        >>> import numpy as np, safetrain
        >>> loss_fn = lambda w, batch: ((w - batch) ** 2).mean()
        >>> result = safetrain.fit(loss_fn, 0.0, safetrain.optax.sgd(0.25), np.ones(8), epochs=3)
        >>> result.history["loss"]
        [1.0, 0.25, 0.0625]
    """
    check_functions(loss_fn, tx)
    check_count("accumulate", accumulate)
    check_count("prefetch", prefetch, least=0)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if weight_fn is not None and not callable(weight_fn):
        raise InvalidArgumentError("weight_fn must be a function of (batch).")
    if monitor == "val_loss":
        _check_needs("patience", patience, "validation_data", validation_data)
    _check_needs("checkpoint_every", checkpoint_every, "checkpoint_dir", checkpoint_dir)
    plan = Plan(
        epochs=1 if epochs is None and steps is None else epochs,
        steps=steps,
        eval_every=eval_every,
        checkpoint_every=checkpoint_every,
        patience=patience,
        min_delta=min_delta,
        monitor=monitor,
        mode=mode,
        callback=callback,
        on_step=on_step,
        keep_opt_state=keep_opt_state,
    )
    training = open_data(data, "data", batch_size, accumulate, seed if shuffle else None, drop_last)
    validation = None
    if validation_data is not None:
        with refusing_several_sets(validation_data, training):
            validation = open_data(validation_data, "validation_data", batch_size)
    _check_data(training, validation, batch_size, plan)
    model, arrays = split_model(params, model_state, wrt)
    placement = Placement(arrays, mesh, batch_axis)
    if mesh is not None and batch_size and batch_size % placement.batch_shards:
        raise InvalidArgumentError(
            f"batch_size={batch_size} cannot be split over {placement.batch_shards} devices. "
            "Choose a multiple of that."
        )

    def train(stack: contextlib.ExitStack) -> FitResult:
        """A function of its own, so that an exception does not keep its locals."""
        state = DeviceState(model, arrays, placement, tx, seed, opt_state)
        stack.callback(state.release)
        checks_gradients = not state.optimizer_absorbs_nans()
        objective = Objective(loss_fn, model, state.optimizer, weight_fn, checks_gradients)
        if batch_size is None:
            loss = functools.partial(objective.loss_of, state.carry, state.frozen)
            refuse_ambiguous_list(data, "data", loss)
            refuse_ambiguous_list(validation_data, "validation_data", loss)
        with placement.active():
            trace = objective.trace(state.carry, state.frozen, training.first_batch())
            shapes, is_averaged = trace.metrics, accumulate > 1 or weight_fn is not None
            is_on_one_cpu = placement.mesh is None and jax.default_backend() == "cpu"
            factored = factored_bytes(trace.jaxpr) if is_on_one_cpu and not is_averaged else 0
            metric_size = sum(map(math.prod, shapes.values()))
            if validation is not None:
                with refusing_several_sets(validation_data, training):
                    trace = objective.trace(
                        state.carry, state.frozen, validation.first_batch(), train=False
                    )
                shapes |= {f"val_{name}": shape for name, shape in trace.metrics.items()}
        plan.check_monitor(shapes)
        engine = Engine(objective, state, prefetch, metric_size, factored)
        stack.callback(engine.release)
        checkpoints = None
        if checkpoint_dir is not None:
            # Imported here, because Orbax takes most of a second.
            from safetrain._training.checkpoints.identity import identify
            from safetrain._training.checkpoints.resuming import Checkpoints

            settings: dict[str, object] = {
                "seed": int(seed),
                "shuffle": bool(shuffle),
                "batch_size": batch_size and int(batch_size),
                "drop_last": bool(drop_last),
                "accumulate": int(accumulate),
                "eval_every": eval_every and int(eval_every),
                "validation": validation is not None,
                "early stopping": patience is not None,
                "monitor": monitor,
                "mode": mode or "min",
            }
            with placement.active():
                identity = identify(objective, state, training, validation, plan, settings)
            checkpoints = Checkpoints(checkpoint_dir, identity, state)
        run = FitRun(plan, state, engine, training, validation, checkpoints)
        if checkpoints is not None:
            checkpoints.open_for(run, stack)
        run.train(progress)
        return run.result(to_host)

    handled = sys.exception()
    try:
        with contextlib.ExitStack() as stack:
            return train(stack)
    except BaseException as error:
        _clear_frames(error, handled)
        raise


def _check_needs(name: str, value: object, needs: str, needed: object) -> None:
    if value is not None and needed is None:
        raise InvalidArgumentError(f"{name} was given without {needs}. Pass both, or neither.")


def _check_data(data: Data, validation: Data | None, batch_size: int | None, plan: Plan) -> None:
    if batch_size and not isinstance(data, ArrayData) and not isinstance(validation, ArrayData):
        raise InvalidArgumentError(
            "batch_size was given, but data is an iterable that makes its own batches. Leave "
            "batch_size out, or pass the data as a tuple or dict of arrays."
        )
    is_stream = isinstance(data, LoaderData) and data.is_one_shot
    has_passes = not is_stream if plan.epochs is None else plan.epochs > 1
    if is_stream and has_passes:
        raise _one_shot_error("data", f"the first of {plan.epochs} epochs")
    has_evaluations = has_passes or plan.eval_every is not None
    if isinstance(validation, LoaderData) and validation.is_one_shot and has_evaluations:
        raise _one_shot_error("validation_data", "its first evaluation")


def _one_shot_error(name: str, first: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{name} is a one-shot iterator, which would be empty after {first}. Pass a list, or an "
        "object that can be iterated again."
    )


def _clear_frames(error: BaseException, outer: BaseException | None) -> None:
    """Drop the locals, and so the arrays, of the finished frames that `error` keeps.

    Args:
        outer: An exception that the caller was already handling, and that is left alone.
    """

    def causes(each: object) -> list[object]:
        return [getattr(each, name, None) for name in ("__cause__", "__context__")]

    for each in _heap.walk([error], causes, {id(outer): None}):
        for frame, _ in traceback.walk_tb(getattr(each, "__traceback__", None)):
            # JAX hides its frames from a traceback, but the visible ones still lead back to them.
            with contextlib.suppress(RuntimeError):  # Raised at the first frame still running.
                link: FrameType | None = frame
                while link is not None:
                    if not _may_go_on(link):
                        link.clear()
                    link = link.f_back


def _may_go_on(frame: FrameType) -> bool:
    """Clearing a suspended generator's frame would close it, and the caller may still need it."""
    is_ours = frame.f_globals.get("__name__", "").startswith("safetrain.")
    return bool(frame.f_code.co_flags & _RESUMABLE) and not is_ours
