"""The course of one fit: stretches of steps, and the pauses between them."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np

from safetrain._support import progress_bar
from safetrain._training.arrays import Arrays
from safetrain._training.chunks import Chunk
from safetrain._training.data import Data
from safetrain._training.engine import Engine
from safetrain._training.history import Means, Progress
from safetrain._training.loader import Loader
from safetrain._training.objective import Report
from safetrain._training.outcome import HostArrays, Outcome
from safetrain._training.plan import Plan
from safetrain._training.result import FitResult
from safetrain.errors import NonFiniteLossError

if TYPE_CHECKING:
    from safetrain._training.checkpoints.resuming import Checkpoints


@dataclasses.dataclass(kw_only=True)
class Run:
    """`fit`'s checked arguments, and where it has got to.

    Attributes:
        best: With `patience`, host copies of the arrays at the best entry of the history.
    """

    plan: Plan
    engine: Engine
    outcome: Outcome
    data: Data
    validation: Data | None
    checkpoints: "Checkpoints | None"
    progress: Progress = dataclasses.field(default_factory=Progress)
    best: HostArrays | None = None

    def __post_init__(self) -> None:
        self._in_epoch = self.data.steps if isinstance(self.data, Arrays) else None
        watchers = self.validation, self.plan.callback, self.checkpoints
        # If nothing looks at the state, the device need not pause for the history's entries.
        self._never_pauses = self._in_epoch is not None and all(x is None for x in watchers)

    def train(self, show_progress: bool | None) -> None:
        plan = self.plan
        if self.checkpoints is not None:
            self.progress, self.best = self.checkpoints.resume(plan, self.data)
            self._reconsider_stop()
        progress, has_data = self.progress, True
        with progress_bar("training", plan.total_steps(self.data.steps), show_progress) as advance:
            advance(progress.steps)
            while has_data and not plan.is_finished(progress):
                has_data = self._train_stretch(advance)
        self._check_parameters()
        if not has_data:
            warnings.warn(
                f"data ended after {progress.steps} of {plan.steps} steps, so training stopped "
                "there. Pass an endless stream, or data that can be iterated again.",
                stacklevel=4,
            )

    def _reconsider_stop(self) -> None:
        """A run that its callback stopped is now to be longer. The callback has the last word."""
        plan, progress = self.plan, self.progress
        if progress.stopped is not None and not plan.is_finished(progress):
            history = progress.with_tail().history
            self._call_back({name: values[-1] for name, values in history.items()})

    def _train_stretch(self, advance: Callable[..., None]) -> bool:
        """Train until the next pause, and do what is due there. Returns whether data is left."""
        plan, progress, before = self.plan, self.progress, self.progress.steps
        to_entry, to_save = plan.until_entry(progress, self._in_epoch), plan.until_save(progress)
        pauses = () if self._never_pauses else (to_entry, to_save)
        count = _soonest(plan.until_end(progress, self._in_epoch), *pauses)
        for report in self.engine.train(self._chunks(count)):
            self._record(report, advance)
        taken, has_data, is_entry = progress.steps - before, True, False
        if isinstance(self.data, Loader) and self.data.ended:
            has_data = self._end_pass(self.data)
            is_entry = has_data and plan.eval_every is None
        is_entry = is_entry or (taken == to_entry and not self._never_pauses)
        is_last = plan.is_reached(progress) or not has_data
        if progress.current.sums and (is_entry or is_last):
            metrics = self._evaluate(is_entry)
            advance(0, _summary(metrics))
            try:
                self._call_back(metrics)
            finally:
                self._save()
        elif is_last or taken == to_save:
            self._save()
        return has_data

    def _chunks(self, count: int | None) -> Iterator[Chunk]:
        data, plan, progress = self.data, self.plan, self.progress
        if isinstance(data, Loader):
            return data.chunks(progress.step_in_epoch, count)
        assert count is not None
        start, pause = progress.step_in_epoch, _soonest(plan.eval_every, plan.checkpoint_every)
        return data.chunks(progress.epoch, start, count, self.engine.grouping, pause)

    def _record(self, report: Report, advance: Callable[..., None]) -> None:
        plan, progress, done = self.plan, self.progress, 0
        progress.tail, progress.tail_is_best = None, False
        while left := len(report.weight) - done:
            to_entry = plan.until_entry(progress, self._in_epoch)
            count = min(left, to_entry or left)
            part = slice(done, done + count)
            metrics = {name: values[part] for name, values in report.metrics.items()}
            progress.current.add(metrics, report.weight[part])
            progress.count_steps(count, self._in_epoch)
            if self._never_pauses and count == to_entry:
                advance(0, _summary(entry := progress.current.result()))
                progress.add_entry(entry, is_best=False)
            done += count
        advance(done)
        if plan.on_step is not None:
            for i in range(done):
                values = {name: float(values[i]) for name, values in report.metrics.items()}
                plan.on_step(progress.steps - done + i + 1, values)
        if not self.engine.healthy:
            raise self._failure(progress.steps + 1, "The loss or its gradient is")

    def _end_pass(self, data: Loader) -> bool:
        """Returns False for a stream that ends before `steps`."""
        progress = self.progress
        if self.plan.steps is not None and (data.is_one_shot or not progress.step_in_epoch):
            return False
        if not progress.step_in_epoch:
            raise data.empty_again_error()
        progress.epoch, progress.step_in_epoch = progress.epoch + 1, 0
        return True

    def _evaluate(self, is_entry: bool) -> dict[str, float]:
        """Make the history's next entry, or else the tail that stands for one at the end."""
        plan, progress = self.plan, self.progress
        metrics = progress.current.result()
        if self.validation is not None:
            means = Means.of(self.engine.evaluate(self.validation.one_pass()))
            metrics |= means.result("val_")
        is_best = plan.patience is not None and progress.improves(
            metrics["val_loss"], plan.min_delta
        )
        if not is_entry:
            progress.tail, progress.tail_is_best = metrics, is_best
            return metrics
        progress.add_entry(metrics, is_best)
        if is_best:
            self._finish_saving()
            self.best = None
            self.best = self.outcome.snapshot(plan.keep_opt_state)
        return metrics

    def _call_back(self, metrics: dict[str, float]) -> None:
        plan, progress = self.plan, self.progress
        progress.stopped = None
        if plan.callback is not None:
            self._finish_saving()  # It may read the directory, or use Orbax itself.
            index = progress.entries - (progress.tail is None)
            stop = plan.callback(index, dict(metrics), self.outcome.copy_of_params())
            if isinstance(stop, bool | np.bool_ | jax.Array) and stop:
                progress.stopped = plan.length

    def _save(self) -> None:
        if self.checkpoints is not None:
            self._check_parameters()
            self._finish_saving()
            progress = self.progress
            progress.position = self.data.position() if isinstance(self.data, Loader) else None
            shared = self.best if progress.is_at_best() else None
            self.checkpoints.save(self.outcome.snapshot(True, shared), self.best, progress)

    def _finish_saving(self) -> None:
        """A save holds host copies, which must go before new ones are made."""
        if self.checkpoints is not None:
            self.checkpoints.directory.wait()

    def _check_parameters(self) -> None:
        """An update can overflow, and no later loss may be left to show it."""
        if self.outcome.has_overflowed():
            raise self._failure(self.progress.steps, "The updated parameters are")

    def _failure(self, step: int, what: str) -> NonFiniteLossError:
        if not self.outcome.has_overflowed():
            arrays, steps = self.outcome.snapshot(True), self.progress.steps
        else:
            # The update before this step overflowed, and consumed the last finite parameters.
            saved = self.checkpoints and self.checkpoints.newest()
            arrays, steps = (saved.latest(), saved.progress.steps) if saved else ({}, 0)
        return NonFiniteLossError(
            f"{what} NaN or infinite at step {step} (counting from 1). This error's `last_good` "
            f"holds the state after {steps} steps, on the host. Check that step's data, lower "
            "the learning rate or clip the gradients.",
            step,
            self.outcome.last_good(arrays, self.progress.history, steps),
        )

    def result(self, on_host: bool) -> FitResult:
        progress = self.progress
        if progress.tail_is_best or progress.is_at_best():
            self.best = None
        self._finish_saving()
        keep = self.plan.keep_opt_state
        return self.outcome.result(progress.with_tail(), self.best, keep, on_host)


def _soonest(*counts: int | None) -> int | None:
    return min((count for count in counts if count is not None), default=None)


def _summary(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
