"""How long a fit lasts, when it pauses to evaluate or save, and when it stops early."""

import dataclasses
import math
from collections.abc import Callable, Mapping

from safetrain._support import check_count
from safetrain._training.history import Entry, Progress
from safetrain._training.user_functions import Callback
from safetrain.errors import InvalidArgumentError


@dataclasses.dataclass(kw_only=True)
class Plan:
    """`fit`'s arguments of these names, checked. Exactly one of `epochs` and `steps` is None.

    An argument `in_epoch` is the number of steps in an epoch, or None if only the loader knows it.
    """

    epochs: int | None
    steps: int | None
    eval_every: int | None
    checkpoint_every: int | None
    patience: int | None
    min_delta: float
    monitor: str
    mode: str | None
    callback: Callback | None
    on_step: Callable[[int, Entry], object] | None
    keep_opt_state: bool

    def __post_init__(self) -> None:
        self._check_early_stopping()
        if self.epochs is not None and self.steps is not None:
            raise InvalidArgumentError(
                "epochs and steps were both given. Pass one: with steps, data is repeated as "
                "often as it takes."
            )
        for name in "epochs", "steps", "eval_every", "checkpoint_every":
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name, takes in ("callback", "epoch, metrics, params"), ("on_step", "step, metrics"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise InvalidArgumentError(f"{name} must be a function of ({takes}).")

    def _check_early_stopping(self) -> None:
        monitor = self.monitor
        if self.patience is None:
            if monitor != "val_loss" or self.mode not in (None, "min"):
                raise InvalidArgumentError(
                    "monitor or mode was given without patience, which is what they are for. Pass "
                    "patience too. To keep the best entry and never stop early, pass a large one."
                )
            return
        check_count("patience", self.patience, least=0)
        if not isinstance(monitor, str):
            raise InvalidArgumentError(f"monitor is {monitor!r}. Pass a name, such as 'val_acc'.")
        if self.mode not in ("min", "max") and not (self.mode is None and monitor.endswith("loss")):
            raise InvalidArgumentError(
                f"mode is {self.mode!r}. Pass mode='max' if a higher {monitor} is better, and "
                "mode='min' if a lower one is."
            )
        self.patience, self.min_delta = int(self.patience), float(self.min_delta)

    def check_monitor(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` has the shape of each metric that the history will hold."""
        numbers = [name for name, shape in shapes.items() if not shape]
        if self.patience is not None and self.monitor not in numbers:
            raise InvalidArgumentError(
                f"monitor is {self.monitor!r}, but the history will have no number of that name. "
                f"Pass one of {numbers}."
            )

    def is_new_best(self, entry: Entry, progress: Progress) -> bool:
        """With `patience`, whether `entry` is better than the best of `progress`. NaN never is."""
        if self.patience is None:
            return False
        sign, best = -1 if self.mode == "max" else 1, math.inf
        if progress.best_epoch is not None:
            best = sign * float(progress.history[self.monitor][progress.best_epoch])
        return sign * float(entry[self.monitor]) < best - self.min_delta

    @property
    def length(self) -> list[int | None]:
        return [self.epochs and int(self.epochs), self.steps and int(self.steps)]

    def total_steps(self, in_epoch: int | None) -> int | None:
        return self.steps or (in_epoch and self.epochs and in_epoch * self.epochs)

    def is_reached(self, progress: Progress) -> bool:
        if self.steps is not None:
            return progress.steps >= self.steps
        return progress.epoch >= (self.epochs or 0)

    def is_longer_than(self, progress: Progress) -> bool:
        """Whether this call may ask for more than the call that came as far as `progress`."""
        pairs = zip(self.length, progress.length or (None, None), strict=True)
        return not any(now and then and now <= then for now, then in pairs)

    def is_out_of_patience(self, progress: Progress) -> bool:
        after_best = 0 if progress.best_epoch is None else progress.best_epoch + 1
        waited = progress.entries - max(after_best, progress.patience_from)
        return self.patience is not None and waited >= max(self.patience, 1)

    def is_finished(self, progress: Progress) -> bool:
        is_stopped = progress.stopped == self.length and self.callback is not None
        is_cut_short = progress.is_out_of_data or is_stopped or self.is_out_of_patience(progress)
        return is_cut_short or self.is_reached(progress)

    def passed_by(self, progress: Progress) -> str | None:
        """If `progress` is beyond the end of this plan, a message that says so."""
        if self.steps is not None and progress.steps > self.steps:
            return f"steps is {self.steps}, but it is past that, at step {progress.steps}"
        if self.epochs is not None and progress.epoch + bool(progress.step_in_epoch) > self.epochs:
            return f"epochs is {self.epochs}, but it is past that, after {progress.epoch} epochs"
        return None

    def until_entry(self, progress: Progress, in_epoch: int | None) -> int | None:
        """The steps until the history's next entry. None: until the loader ends its pass."""
        if self.eval_every is not None:
            return self.eval_every - progress.steps % self.eval_every
        return in_epoch and in_epoch - progress.step_in_epoch

    def until_save(self, progress: Progress) -> int | None:
        """The steps until `checkpoint_every` next asks for a save."""
        by_epochs = self.steps is None and self.eval_every is None
        count = progress.step_in_epoch if by_epochs else progress.steps
        return self.checkpoint_every and self.checkpoint_every - count % self.checkpoint_every

    def is_save_due(self, progress: Progress) -> bool:
        return bool(self.checkpoint_every) and self.until_save(progress) == self.checkpoint_every

    def until_end(self, progress: Progress, in_epoch: int | None) -> int | None:
        if self.steps is not None:
            return self.steps - progress.steps
        epochs = (self.epochs or 0) - progress.epoch
        return in_epoch and in_epoch * epochs - progress.step_in_epoch
