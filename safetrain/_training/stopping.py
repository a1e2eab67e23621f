"""Early stopping: which entry of the history is the best, and when to give up on a better one."""

import dataclasses
import math
from collections.abc import Mapping

from safetrain._support import check_count
from safetrain._training.history import Entry, Progress
from safetrain.errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class Stopping:
    """`fit`'s arguments of these names."""

    patience: int
    min_delta: float
    monitor: str
    mode: str

    @classmethod
    def of(
        cls, patience: int | None, min_delta: float, monitor: str, mode: str | None
    ) -> "Stopping | None":
        """The checked arguments, or None if they ask for no early stopping."""
        if patience is None:
            if monitor != "val_loss" or mode not in (None, "min"):
                raise InvalidArgumentError(
                    "monitor or mode was given without patience, which is what they are for. Pass "
                    "patience too. To keep the best entry and never stop early, pass a large one."
                )
            return None
        check_count("patience", patience, least=0)
        if not isinstance(monitor, str):
            raise InvalidArgumentError(f"monitor is {monitor!r}. Pass a name, such as 'val_acc'.")
        mode = "min" if mode is None and monitor.endswith("loss") else mode
        if mode not in ("min", "max"):
            raise InvalidArgumentError(
                f"mode is {mode!r}. Pass mode='max' if a higher {monitor} is better, and "
                "mode='min' if a lower one is."
            )
        return cls(int(patience), float(min_delta), monitor, mode)

    def check_monitor(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` has those of all that the history will hold."""
        numbers = [name for name, shape in shapes.items() if not shape]
        if self.monitor not in numbers:
            raise InvalidArgumentError(
                f"monitor is {self.monitor!r}, but the history will have no number of that name. "
                f"Pass one of {numbers}."
            )

    def improves(self, entry: Entry, progress: Progress) -> bool:
        """Whether `entry` is better than the best of `progress`. NaN never is."""
        sign, best = 1 if self.mode == "min" else -1, math.inf
        if progress.best_epoch is not None:
            best = sign * float(progress.history[self.monitor][progress.best_epoch])
        return sign * float(entry[self.monitor]) < best - self.min_delta

    def gives_up(self, progress: Progress) -> bool:
        after_best = 0 if progress.best_epoch is None else progress.best_epoch + 1
        return progress.entries - max(after_best, progress.patience_from) >= max(self.patience, 1)
