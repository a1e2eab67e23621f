"""How far a fit has come. All plain Python, so that a checkpoint can hold it as JSON."""

import copy
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np


@dataclasses.dataclass
class Means:
    """Weighted running means, in double precision. `examples` is the total weight."""

    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    examples: float = 0

    def add(self, metrics: dict[str, np.ndarray], weights: np.ndarray) -> None:
        """Add one value for each step. In order, so that their grouping makes no difference."""
        factors = weights.tolist()
        for name, values in metrics.items():
            total = self.sums.get(name, 0.0)
            for value, factor in zip(values.tolist(), factors, strict=True):
                total += value * factor
            self.sums[name] = total
        for factor in factors:
            self.examples += factor

    def result(self, prefix: str = "") -> dict[str, float]:
        names = sorted(self.sums, key=lambda name: name != "loss")
        return {prefix + name: self.sums[name] / (self.examples or math.nan) for name in names}

    @classmethod
    def of(cls, reports: Iterable[tuple[dict[str, np.ndarray], np.ndarray]]) -> "Means":
        means = cls()
        for report in reports:
            means.add(*report)
        return means


@dataclasses.dataclass
class Progress:
    """The steps taken, and their history.

    Attributes:
        epoch: The number of finished passes over the data.
        current: The means since the last entry of `history`.
        best_epoch: The index in `history` of the best validation loss.
        tail: The entry for `current`, if the run ended between two entries. It is kept apart, so
            that a longer run can go on as if there had been no end.
        stopped: If the callback stopped the run, the `epochs` and `steps` that it was to have.
        position: The loader's own account of where it is.
    """

    epoch: int = 0
    step_in_epoch: int = 0
    steps: int = 0
    current: Means = dataclasses.field(default_factory=Means)
    history: dict[str, list[float]] = dataclasses.field(default_factory=lambda: {"loss": []})
    best_epoch: int | None = None
    tail: dict[str, float] | None = None
    tail_is_best: bool = False
    stopped: list[int | None] | None = None
    position: str | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Progress":
        return cls(**copy.deepcopy({**fields, "current": Means(**fields["current"])}))

    @property
    def entries(self) -> int:
        return len(self.history["loss"])

    def count_steps(self, count: int, in_epoch: int | None) -> None:
        """`in_epoch` is None for a loader, which alone knows where its pass ends."""
        self.steps, self.step_in_epoch = self.steps + count, self.step_in_epoch + count
        if in_epoch is not None:
            epochs, self.step_in_epoch = divmod(self.step_in_epoch, in_epoch)
            self.epoch += epochs

    def add_entry(self, metrics: dict[str, float], is_best: bool) -> None:
        self.best_epoch = self.entries if is_best else self.best_epoch
        for name, value in metrics.items():
            self.history.setdefault(name, []).append(value)
        self.current, self.tail, self.tail_is_best = Means(), None, False

    def with_tail(self) -> "Progress":
        """As the user sees it."""
        if self.tail is None:
            return self
        whole = copy.deepcopy(self)
        whole.add_entry(self.tail, self.tail_is_best)
        return whole

    def improves(self, val_loss: float, min_delta: float) -> bool:
        best = math.inf if self.best_epoch is None else self.history["val_loss"][self.best_epoch]
        return val_loss < best - min_delta

    def is_at_best(self) -> bool:
        """Whether no step has been taken since the best entry."""
        return self.best_epoch == self.entries - 1 and not self.current.sums

    def out_of_patience(self, patience: int | None) -> bool:
        since_best = self.entries - (0 if self.best_epoch is None else self.best_epoch + 1)
        return patience is not None and since_best >= max(patience, 1)
