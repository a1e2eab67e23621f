"""How long a fit lasts, and when it pauses to evaluate or save."""

import dataclasses
from collections.abc import Callable
from typing import Any

from safetrain._support import check_count
from safetrain._training.history import Progress
from safetrain._training.stopping import Stopping
from safetrain.errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Some of `fit`'s arguments. Exactly one of `epochs` and `steps` is None."""

    epochs: int | None
    steps: int | None
    eval_every: int | None
    checkpoint_every: int | None
    stopping: Stopping | None
    callback: Callable[..., Any] | None
    on_step: Callable[..., Any] | None
    keep_opt_state: bool

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise InvalidArgumentError(
                "epochs and steps were both given. Pass one: with steps, data is repeated as "
                "often as it takes."
            )
        check_count(*(("epochs", self.epochs) if self.steps is None else ("steps", self.steps)))
        for name in "eval_every", "checkpoint_every":
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name, takes in ("callback", "epoch, metrics, params"), ("on_step", "step, metrics"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise InvalidArgumentError(f"{name} must be a function of ({takes}).")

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
        """Than the call that came as far as `progress`. If they cannot be compared, it may be."""
        pairs = zip(self.length, progress.length or (None, None), strict=True)
        return not any(now and then and now <= then for now, then in pairs)

    def is_stopped(self, progress: Progress) -> bool:
        """By the callback."""
        return progress.stopped == self.length and self.callback is not None

    def is_out_of_patience(self, progress: Progress) -> bool:
        return self.stopping is not None and self.stopping.gives_up(progress)

    def is_finished(self, progress: Progress) -> bool:
        tests = self.is_reached, self.is_stopped, self.is_out_of_patience
        return progress.is_out_of_data or any(test(progress) for test in tests)

    def passed_by(self, progress: Progress) -> str | None:
        """In words, if `progress` is beyond the end."""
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
        return (
            self.checkpoint_every is not None and self.until_save(progress) == self.checkpoint_every
        )

    def until_end(self, progress: Progress, in_epoch: int | None) -> int | None:
        if self.steps is not None:
            return self.steps - progress.steps
        epochs = (self.epochs or 0) - progress.epoch
        return in_epoch and in_epoch * epochs - progress.step_in_epoch
