"""The course of one fit: stretches of steps, and the pauses between them."""

import collections
import copy
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np

from safetrain._support import progress_bar
from safetrain._training.arrays import ArrayData
from safetrain._training.chunks import Chunk
from safetrain._training.data import Data
from safetrain._training.device_state import DeviceState
from safetrain._training.digests import of_sample
from safetrain._training.engine import Engine
from safetrain._training.history import Entry, Means, Measured, Progress, by_step
from safetrain._training.interrupts import Interrupts
from safetrain._training.loader import LoaderData
from safetrain._training.model import HostArrays
from safetrain._training.plan import Plan
from safetrain._training.result import FitResult
from safetrain._training.user_functions import asked_for
from safetrain.errors import NonFiniteLossError

if TYPE_CHECKING:
    from safetrain._training.checkpoints.resuming import Checkpoints

_log = logging.getLogger("safetrain.fit")


@dataclasses.dataclass
class FitRun:
    """The parts of one fit, and where it has got to. Resuming replaces `progress` and `best`.

    Attributes:
        best: With `patience`, host copies of the arrays at the best entry of the history.
    """

    plan: Plan
    state: DeviceState
    engine: Engine
    data: Data
    validation: Data | None
    checkpoints: "Checkpoints | None"
    progress: Progress = dataclasses.field(default_factory=Progress)
    best: HostArrays | None = None

    def __post_init__(self) -> None:
        plan, extras = self.plan, ("model_state", "opt_state")
        self._callback_extras = [] if plan.callback is None else asked_for(plan.callback, 3, extras)
        self._in_epoch = self.data.steps if isinstance(self.data, ArrayData) else None
        watchers = self.validation, plan.callback, plan.patience, self.checkpoints
        # If nothing looks at the state, the device need not pause for the history's entries.
        self._never_pauses = self._in_epoch is not None and all(x is None for x in watchers)
        # Several processes would each be interrupted at another step, and could not save together.
        self._interrupts = Interrupts(self.checkpoints is not None and jax.process_count() == 1)
        self._unlogged = collections.deque[tuple[int, Entry]]()
        self._last_chunk: Chunk | None = None
        self._saved_at = 0, 0  # The epoch and the steps of the last checkpoint.

    def train(self, show_progress: bool | None) -> None:
        plan, progress, interrupts = self.plan, self.progress, self._interrupts
        progress.length, self._saved_at = plan.length, (progress.epoch, progress.steps)
        bar = progress_bar("training", plan.total_steps(self.data.steps), show_progress)
        with bar as advance, interrupts.held():
            advance(progress.steps)
            self._pause(advance)  # A resumed run may have been interrupted during a pause.
            while not plan.is_finished(progress) and interrupts.caught is None:
                for measured in self.engine.train(self._chunks()):
                    self._record(measured, advance)
                self._pause(advance)
        if interrupts.caught is not None:
            self._finish_saving()
            self._log_steps()
            raise interrupts.caught
        self._check_parameters()
        if progress.is_out_of_data:
            warnings.warn(
                f"data ended after {progress.steps} of {plan.steps} steps, so training stopped "
                "there. Pass an endless stream, or data that can be iterated again.",
                stacklevel=4,
            )

    def _chunks(self) -> Iterator[Chunk]:
        """The data until the next pause, or until an interrupt."""
        data, plan, progress = self.data, self.plan, self.progress
        pauses = plan.until_entry(progress, self._in_epoch), plan.until_save(progress)
        to_end = plan.until_end(progress, self._in_epoch)
        count = to_end if self._never_pauses else _soonest(to_end, *pauses)
        if isinstance(data, LoaderData):
            chunks = data.chunks(count)
        else:
            assert count is not None
            start, pause = progress.step_in_epoch, _soonest(plan.eval_every, plan.checkpoint_every)
            chunks = data.chunks(progress.epoch, start, count, self.engine.grouping, pause)
        while (chunk := self._interrupts.allowing(lambda: next(chunks, None))) is not None:
            if self.checkpoints is not None and isinstance(data, LoaderData):
                self._last_chunk = chunk
            yield chunk

    def _record(self, measured: Measured, advance: Callable[..., None]) -> None:
        """Count the steps of one chunk, which may span several entries of the history."""
        plan, progress, (metrics, weights), done = self.plan, self.progress, measured, 0
        progress.tail, progress.tail_is_best, progress.stopped = None, False, None
        progress.next_batch = None
        while left := len(weights) - done:
            to_entry = plan.until_entry(progress, self._in_epoch)
            count = min(left, to_entry or left)
            part = slice(done, done + count)
            progress.current.add({name: x[part] for name, x in metrics.items()}, weights[part])
            progress.count_steps(count, self._in_epoch)
            progress.is_entry_due = count == to_entry
            if self._never_pauses and progress.is_entry_due:
                advance(0, _summary(entry := progress.current.result()))
                progress.add_entry(entry, is_best=False)
            done += count
        advance(done)
        if plan.on_step is not None:
            columns = map(by_step, metrics.values())
            rows = (dict(zip(metrics, row, strict=True)) for row in zip(*columns, strict=True))
            self._unlogged.extend(enumerate(rows, progress.steps - done + 1))
            self._interrupts.allowing(self._log_steps)
        if not self.engine.healthy:
            raise self._failure(progress.steps + 1, "The loss or its gradient is")

    def _log_steps(self) -> None:
        """Call `on_step`. After an interrupt, that waits until the checkpoint is written."""
        while self._unlogged and self.plan.on_step is not None:
            self.plan.on_step(*self._unlogged.popleft())

    def _pause(self, advance: Callable[..., None]) -> None:
        """Evaluate, call back and save, as far as each is due."""
        plan, progress, data = self.plan, self.progress, self.data
        if isinstance(data, LoaderData) and data.ended:
            self._end_pass(data)
        is_last = plan.is_reached(progress) or progress.is_out_of_data
        is_due = progress.is_entry_due or (is_last and progress.lacks_entry())
        if is_due and (measured := self._interrupts.allowing(self.validate)) is not None:
            metrics = progress.current.result() | measured
            self._enter(metrics)
            advance(0, _summary(metrics))
            try:
                self._call_back(metrics)
                self._interrupts.allowing(self._note_next_batch)
            finally:
                self._save()
        elif self._saved_at != (progress.epoch, progress.steps) or progress.is_out_of_data:
            is_interrupted = self._interrupts.caught is not None
            if is_last or is_interrupted or plan.is_save_due(progress):
                self._save()

    def _end_pass(self, data: LoaderData) -> None:
        """Count an epoch, or end the run if a stream has run out."""
        progress, data.ended = self.progress, False
        if self.plan.steps is not None and (data.is_one_shot or not progress.step_in_epoch):
            progress.is_out_of_data = True
            return
        if not progress.step_in_epoch:
            raise data.empty_again_error()
        if progress.epoch == progress.loader_from:
            progress.first_pass_end = self._last_batch()
        progress.epoch, progress.step_in_epoch, progress.next_batch = progress.epoch + 1, 0, None
        progress.is_entry_due |= self.plan.eval_every is None and bool(progress.current.sums)

    def validate(self) -> Entry:
        """The metrics of the present state on the validation data, if there is any."""
        if self.validation is None:
            return {}
        means = Means()
        for measured in self.engine.evaluate(self.validation.one_pass()):
            means.add(*measured)
        return means.result("val_")

    def _enter(self, metrics: Entry) -> None:
        """Make the history's next entry, or else the tail that stands for one at the end."""
        plan, progress = self.plan, self.progress
        is_best = plan.is_new_best(metrics, progress)
        if not progress.is_entry_due:
            progress.tail, progress.tail_is_best = metrics, is_best
            return
        progress.add_entry(metrics, is_best)
        if is_best:
            self._finish_saving()
            self.best = None  # So that the host never holds two.
            self.best = self.state.snapshot(plan.keep_opt_state)

    def forget_best(self) -> None:
        """From here on, compare only later entries with each other."""
        progress, self.best = self.progress, None
        progress.best_epoch, progress.tail_is_best = None, False
        progress.patience_from = progress.entries

    def ask_callback_again(self) -> None:
        """Ask about the last entry, at which the callback ended the run that is being resumed."""
        history = self.progress.with_tail().history
        self._call_back({name: values[-1] for name, values in history.items()})

    def _call_back(self, metrics: Entry) -> None:
        plan, progress = self.plan, self.progress
        progress.stopped, progress.is_callback_due = None, True
        if plan.callback is not None:
            self._finish_saving()  # The callback may read the directory, or use Orbax itself.
            index = progress.entries - (progress.tail is None)
            asked = self._callback_extras
            params, model_state, opt_state = self.state.copies("opt_state" in asked)
            offered = {"model_state": model_state, "opt_state": opt_state}
            extras = {name: offered[name] for name in asked}
            stop = plan.callback(index, copy.deepcopy(metrics), params, **extras)
            if isinstance(stop, bool | np.bool_ | jax.Array) and stop:
                progress.stopped = plan.length
        progress.is_callback_due = False

    def _note_next_batch(self) -> None:
        """A callback may change the loader, as `set_epoch` does, and a resumed run must notice."""
        plan, data = self.plan, self.data
        if self.checkpoints and plan.callback and isinstance(data, LoaderData):
            data.bookmark(self.progress.step_in_epoch)  # Before `peek` moves the loader on.
            if not plan.is_finished(self.progress):
                self.progress.next_batch = of_sample(data.peek())

    def _save(self) -> None:
        if self.checkpoints is not None:
            self._check_parameters()
            self._finish_saving()
            progress, data = self.progress, self.data
            progress.position, progress.position_step = None, 0
            if isinstance(data, LoaderData):
                progress.position, progress.position_step = data.bookmark(progress.step_in_epoch)
                progress.last_batch = self._last_batch()
            shared = self.best if progress.is_at_best() else None
            self.checkpoints.save(self.state.snapshot(True, shared), self.best, progress)
            self._saved_at = progress.epoch, progress.steps

    def _last_batch(self) -> int | None:
        chunk = self._last_chunk
        return self.progress.last_batch if chunk is None else of_sample(chunk.groups)

    def _finish_saving(self) -> None:
        """A save holds host copies, which must go before new ones are made."""
        if self.checkpoints is not None:
            self.checkpoints.directory.wait()

    def _check_parameters(self) -> None:
        """An update can overflow, and no later loss may be left to show it."""
        if self.state.has_overflowed():
            raise self._failure(self.progress.steps, "The updated parameters are")

    def _failure(self, step: int, what: str) -> NonFiniteLossError:
        if not self.state.has_overflowed():
            arrays, steps = self.state.snapshot(True), self.progress.steps
        else:
            # The update before this step overflowed, and consumed the last finite parameters.
            saved = self.checkpoints and self.checkpoints.newest()
            arrays, steps = (saved.latest(), saved.progress.steps) if saved else ({}, 0)
        params, model_state, opt_state = self.state.on_host(arrays, share_frozen=True)
        return NonFiniteLossError(
            f"{what} NaN or infinite at step {step} (counting from 1). This error's `last_good` "
            f"holds the state after {steps} steps, on the host. Check that step's data, lower "
            "the learning rate or clip the gradients.",
            step,
            FitResult(params, self.progress.history, model_state, steps, opt_state=opt_state),
        )

    def result(self, on_host: bool) -> FitResult:
        """The result at the best entry if there is one, and else at the last step."""
        state, keep = self.state, self.plan.keep_opt_state
        if self.progress.tail_is_best or self.progress.is_at_best():
            self.best = None
        self._finish_saving()
        if keep and self.best is not None and not self.best.keys() >= state.named().keys():
            _log.warning("The best entry was saved without keep_opt_state, so opt_state is None.")
            keep = False
        if on_host:
            params, model_state, opt_state = state.on_host(self.best or state.snapshot(keep))
        else:
            state.load(self.best or {})
            params, model_state, opt_state = state.hand_over(keep)
        return self.progress.result(params, model_state, opt_state if keep else None)


def _soonest(*counts: int | None) -> int | None:
    return min((count for count in counts if count is not None), default=None)


def _summary(metrics: Entry) -> str:
    return "  ".join(f"{name} {x:.4g}" for name, x in metrics.items() if isinstance(x, float))
