"""Run chunks on the devices, without waiting for one before sending the next."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from safetrain._compile import policies
from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.function_state import FunctionState
from safetrain._compile.report.recompiles import Recompiles, by_name
from safetrain._training import programs
from safetrain._training.chunks import Chunk, Grouping
from safetrain._training.device_state import DeviceState
from safetrain._training.history import Measured
from safetrain._training.objective import FrozenArraysChange, Objective, OnNan, Report
from safetrain._training.products import one_at_a_time
from safetrain._types import Args, Function, Kwargs, PyTree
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
        factored_bytes: How much of a step's gradient can be checked through its factors.

    Attributes:
        grouping: How many steps a chunk of training data may have.
        healthy: False once a step was not finite. `state` is then as it was before that step, since
            later steps, already sent, do nothing.
    """

    def __init__(
        self,
        objective: Objective,
        state: DeviceState,
        ahead: int,
        metric_size: int,
        factored_bytes: int,
    ) -> None:
        self._objective, self._placement, self._state = objective, state.placement, state
        self._ahead, self.healthy = ahead, True
        size = sum(x.nbytes for x in (*state.named(False).values(), *state.frozen.values()))
        is_small, stalls = size <= _SMALL_MODEL_BYTES, _control_flow_stalls(state.carry.step)
        most = _STEPS_IF_SMALL if is_small else _STEPS_IF_LARGE
        most = max(1, min(most, _REPORTED_NUMBERS // metric_size))
        self.grouping = Grouping(most, stalls, gathers=is_small and state.placement.mesh is None)
        self._on_nan = OnNan.SELECT if stalls else OnNan.REPLAY if is_small else OnNan.BRANCH
        is_mostly_factored = 2 * factored_bytes > sum(x.nbytes for x in state.carry.trainable)
        if self._on_nan is OnNan.BRANCH and is_mostly_factored:
            self._on_nan = OnNan.BRANCH_ON_FACTORS
        self._ok = state.placement.copy_in(np.True_)
        self._structure = None
        self._bind()

    def train(self, chunks: Iterable[Chunk]) -> Iterator[Measured]:
        """For each chunk, the metrics of the steps that succeeded."""
        state = self._state

        def send(chunk: Chunk) -> tuple[jax.Array, Report]:
            groups, short = self._placement.batches(chunk.groups), chunk.short
            if short is not None:
                short = short._replace(groups=self._placement.batches(short.groups))
            data = groups, short, chunk.table, np.uint32(len(chunk.examples))
            while True:
                self._bind()
                try:
                    state.leaves, self._ok, reported = self._train(
                        state.leaves, self._ok, state.frozen, *data
                    )
                except FrozenArraysChange as change:
                    state.thaw(change.numbers)
                else:
                    return reported

        for examples, (done, report) in self._pipeline(send, chunks):
            self.healthy = bool(done == len(examples))
            yield _measured(report, int(done), examples, "data")
            if not self.healthy:
                return

    def evaluate(self, chunks: Iterable[Chunk]) -> Iterator[Measured]:
        """The metrics of each chunk, which is one batch."""
        self._bind()
        state, numbers = self._state, itertools.count(1)

        def send(chunk: Chunk) -> Report:
            groups = self._placement.batches(chunk.groups)
            return self._evaluate(state.leaves, state.frozen, groups, np.int32(next(numbers)))

        for examples, report in self._pipeline(send, chunks):
            yield _measured(report, 1, examples, "validation_data")

    def _bind(self) -> None:
        """Make `_train` and `_evaluate`, unless they are for the carry's present structure."""
        state, objective = self._state, self._objective
        if self._structure is state.structure:
            return
        self._structure = state.structure
        training: Kwargs = {"donate_argnums": (0, 1)}
        evaluation = {}
        if self._on_nan is OnNan.BRANCH_ON_FACTORS:
            training["compiler_options"] = one_at_a_time()
        if self._placement.mesh is not None:
            whole = self._ok.sharding
            training["out_shardings"] = [x.sharding for x in state.leaves], whole, whole
            evaluation["out_shardings"] = whole

        def bind(options: Kwargs, fn: Function, *args: object) -> Function:
            bound = functools.partial(fn, objective, state.structure, *args)
            vars(bound).update(__name__=objective.loss.name, __qualname__=objective.loss.name)
            return Dispatcher(
                FunctionState(policies.STEP, options, recompiles=Recompiles("fit", _batch))
            ).bind(bound)

        self._train = bind(training, programs.train, self._on_nan)
        self._evaluate = bind(evaluation, programs.evaluate)

    def _pipeline(
        self, send: Callable[[Chunk], PyTree], chunks: Iterable[Chunk]
    ) -> Iterator[tuple[np.ndarray, PyTree]]:
        """Each chunk's `examples` and its fetched result, up to `ahead` chunks behind `send`."""
        waiting = collections.deque[tuple[np.ndarray, PyTree]]()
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


def _batch(fn: Function, args: Args, kwargs: Kwargs) -> dict[str, PyTree]:
    """For a `RecompileWarning`, the types of the last batch in a call of one of the programs."""
    group = by_name(fn, args, kwargs)["groups"][-1]

    def of_one_step(x: jax.Array | np.ndarray) -> jax.ShapeDtypeStruct:
        # JAX warns of a 64-bit dtype here, though it takes a NumPy array of one in silence.
        return jax.ShapeDtypeStruct(x.shape[2:], jax.dtypes.canonicalize_dtype(x.dtype, True))

    return {"batch": jax.tree.map(of_one_step, group)}


def _fetch(examples: np.ndarray, result: PyTree) -> tuple[np.ndarray, PyTree]:
    return examples, jax.tree.map(np.array, result)


def _measured(report: Report, steps: int, examples: np.ndarray, data: str) -> Measured:
    """The first `steps` rows of a fetched report. A bad weight may be why the next step failed."""
    weights = np.asarray(examples if report.weight is None else report.weight)[: len(examples)]
    if report.weight is not None and np.isnan(weights[: steps + 1]).any():
        raise InvalidArgumentError(
            f"weight_fn gave a batch of {data} a negative or non-finite weight. Return the number "
            "of items that the batch's loss is a mean over."
        )
    return {name: np.asarray(x[:steps]) for name, x in report.metrics.items()}, weights[:steps]
