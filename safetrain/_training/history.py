"""How far a fit has come. All plain Python, so that a checkpoint can hold it as JSON."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np


@dataclasses.dataclass
class Means:
    """Running means over examples, in double precision."""

    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    examples: int = 0

    def add(self, examples: int, metrics: dict[str, np.ndarray]) -> int:
        """Add steps of `examples` examples each, and return how many there were."""
        for name, values in metrics.items():
            self.sums[name] = self.sums.get(name, 0.0) + examples * sum(values.tolist())
        self.examples += examples * len(metrics["loss"])
        return len(metrics["loss"])

    def result(self, prefix: str = "") -> dict[str, float]:
        names = sorted(self.sums, key=lambda name: name != "loss")
        return {prefix + name: self.sums[name] / self.examples for name in names}

    @classmethod
    def of(cls, reports: Iterable[tuple[int, dict[str, np.ndarray]]]) -> "Means":
        means = cls()
        for report in reports:
            means.add(*report)
        return means


@dataclasses.dataclass
class Progress:
    """Finished epochs, and the steps taken in the current one."""

    epoch: int = 0
    step_in_epoch: int = 0
    steps: int = 0
    current: Means = dataclasses.field(default_factory=Means)
    history: dict[str, list[float]] = dataclasses.field(default_factory=lambda: {"loss": []})
    best_epoch: int | None = None

    def finish_epoch(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.history.setdefault(name, []).append(value)
        self.epoch, self.step_in_epoch, self.current = self.epoch + 1, 0, Means()

    def note_if_best(self, min_delta: float) -> bool:
        """Make the last epoch the best one, if its validation loss is."""
        losses = self.history["val_loss"]
        best = math.inf if self.best_epoch is None else losses[self.best_epoch]
        if losses[-1] < best - min_delta:
            self.best_epoch = self.epoch - 1
        return self.best_epoch == self.epoch - 1

    def out_of_patience(self, patience: int | None) -> bool:
        since_best = self.epoch - (0 if self.best_epoch is None else self.best_epoch + 1)
        return patience is not None and since_best >= max(patience, 1)
