"""Run chunks on the devices, without waiting for one before sending the next."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.recompiles import Recompiles, by_name
from safetrain._compile.specialization import Policy
from safetrain._training import programs
from safetrain._training.chunks import Chunk, Grouping
from safetrain._training.device_state import DeviceState
from safetrain._training.objective import FrozenArraysChange, Objective, OnNan, Report
from safetrain._training.placement import Placement, in_device_memory
from safetrain.errors import InvalidArgumentError

# A small model saves dispatches by grouping steps. On the CPU a large one saves allocating its
# temporaries, and groups few, since a dispatch cannot be interrupted.
_SMALL_MODEL_BYTES = 1 << 22
_STEPS_IF_SMALL, _STEPS_IF_LARGE = 256, 8
# A dispatch reports the metrics of each of its steps, and a metric may be a large matrix.
_REPORTED_NUMBERS = 1 << 18


class Engine:
    """Owns a fit's programs, and advances its state.

    Args:
        ahead: How many dispatches may be waiting on the device.
        metric_size: How many numbers the metrics of one step have.

    Attributes:
        healthy: False once a step was not finite. `state` is then the one before that step, since
            later steps, already sent, do nothing.
    """

    def __init__(
        self,
        objective: Objective,
        placement: Placement,
        state: DeviceState,
        ahead: int,
        metric_size: int,
    ) -> None:
        self._objective, self._placement, self._state = objective, placement, state
        self._ahead, self.healthy = ahead, True
        carry = state.carry
        with placement.active():
            trainable = list(map(in_device_memory, carry.trainable))
            absorbs = objective.optimizer.absorbs_nans(trainable, carry.opt_state)
        objective.checks_gradients = not absorbs
        size = sum(x.nbytes for x in (*state.carried().values(), *state.frozen.values()))
        is_small, stalls = size <= _SMALL_MODEL_BYTES, _control_flow_stalls(carry.step)
        most = _STEPS_IF_SMALL if is_small else _STEPS_IF_LARGE
        most = max(1, min(most, _REPORTED_NUMBERS // metric_size))
        self.grouping = Grouping(most, stalls, gathers=is_small and placement.mesh is None)
        self._on_nan = OnNan.SELECT if stalls else OnNan.REPLAY if is_small else OnNan.BRANCH
        self._ok = placement.copy_in(np.True_)
        self._structure = None

    def train(self, chunks: Iterable[Chunk]) -> Iterator[Report]:
        """For each chunk, a report with one value for each step that succeeded."""
        state = self._state

        def send(chunk: Chunk) -> Any:
            groups, short = self._placement.batches(chunk.groups), chunk.short
            if short is not None:
                short = short._replace(groups=self._placement.batches(short.groups))
            data = groups, short, chunk.table, np.uint32(chunk.steps)
            while True:
                self._bind()
                try:
                    state.leaves, self._ok, outcome = self._train(
                        state.leaves, self._ok, state.frozen, *data
                    )
                except FrozenArraysChange as change:
                    state.thaw(change.numbers)
                else:
                    return outcome

        for examples, (done, report) in self._pipeline(send, chunks):
            self.healthy = bool(done == len(examples))
            _check_weights(report, min(int(done) + 1, len(examples)), "data")
            yield _first_steps(report, int(done), examples)
            if not self.healthy:
                return

    def evaluate(self, chunks: Iterable[Chunk]) -> Iterator[Report]:
        """A report for each chunk, which is one batch."""
        self._bind()
        state, index = self._state, 0

        def send(chunk: Chunk) -> Any:
            nonlocal index
            index += 1
            groups = self._placement.batches(chunk.groups)
            return self._evaluate(state.leaves, state.frozen, groups, np.int32(index))

        for examples, report in self._pipeline(send, chunks):
            _check_weights(report, 1, "validation_data")
            yield _first_steps(report, 1, examples)

    def _bind(self) -> None:
        """Make the two functions, for the present structure of the carry."""
        state, objective = self._state, self._objective
        if self._structure is state.structure:
            return
        self._structure = state.structure
        training: dict[str, Any] = {"donate_argnums": (0, 1)}
        evaluation = {}
        if self._placement.mesh is not None:
            whole = self._ok.sharding
            training["out_shardings"] = [x.sharding for x in state.leaves], whole, whole
            evaluation["out_shardings"] = whole

        def bind(options: dict[str, Any], fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
            bound = functools.partial(fn, objective, state.structure, *args)
            vars(bound).update(__name__=objective.loss.name, __qualname__=objective.loss.name)
            return Dispatcher(Policy(options, recompiles=Recompiles("fit", _batch))).bind(bound)

        self._train = bind(training, programs.train, self._on_nan)
        self._evaluate = bind(evaluation, programs.evaluate)

    def _pipeline(self, send: Callable[[Chunk], Any], chunks: Iterable[Chunk]) -> Iterator[Any]:
        waiting: collections.deque[Any] = collections.deque()
        for chunk in chunks:
            with self._placement.active():
                waiting.append((chunk.examples, send(chunk)))
            if len(waiting) > self._ahead:
                yield _fetch(*waiting.popleft())
        while waiting:
            yield _fetch(*waiting.popleft())

    def release(self) -> None:
        """Let go of the programs, and of the arrays that the user's functions captured."""
        if not self._ok.is_deleted():
            self._ok.delete()
        vars(self).clear()


def _control_flow_stalls(array: jax.Array) -> bool:
    """On a GPU, the host waits for each branch's or loop's condition, and cannot work ahead."""
    return any(device.platform == "gpu" for device in array.devices())


def _batch(fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """The types of the last batch that one of the programs is given."""
    group = by_name(fn, args, kwargs)["groups"][-1]

    def of_one_step(x: Any) -> jax.ShapeDtypeStruct:
        # JAX warns of a 64-bit dtype here, though it takes a NumPy array of one in silence.
        return jax.ShapeDtypeStruct(x.shape[2:], jax.dtypes.canonicalize_dtype(x.dtype, True))

    return {"batch": jax.tree.map(of_one_step, group)}


def _fetch(examples: np.ndarray, outcome: Any) -> Any:
    return examples, jax.tree.map(np.array, outcome)


def _first_steps(report: Report, steps: int, examples: np.ndarray) -> Report:
    weights = (examples if report.weight is None else report.weight)[:steps]
    return Report({name: values[:steps] for name, values in report.metrics.items()}, weights)


def _check_weights(report: Report, steps: int, data: str) -> None:
    if report.weight is not None and np.isnan(report.weight[:steps]).any():
        raise InvalidArgumentError(
            f"weight_fn gave a batch of {data} a negative or non-finite weight. Return the number "
            "of items that the batch's loss is a mean over."
        )
