"""How far a fit has come. A checkpoint holds it as JSON."""

import copy
import dataclasses
import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

Value = float | np.ndarray
"""The value of a metric: a number, or for a metric such as a confusion matrix, an array."""

Entry = dict[str, Value]
History = dict[str, list[Any]]


def by_step(values: np.ndarray) -> list[Value]:
    """The values of one metric in a report."""
    return values.tolist() if values.ndim == 1 else list(values.astype(np.float64))


@dataclasses.dataclass
class Means:
    """Weighted running means, in double precision.

    Attributes:
        examples: The total weight.
        missed: For each metric, the weight before it began. A resumed run may have other metrics.
    """

    sums: Entry = dataclasses.field(default_factory=dict)
    examples: float = 0
    missed: dict[str, float] = dataclasses.field(default_factory=dict)

    def add(self, metrics: dict[str, np.ndarray], weights: np.ndarray) -> None:
        """Add one value for each step. In order, so that their grouping makes no difference."""
        factors, before, self.sums = weights.tolist(), self.sums, {}
        for name, values in metrics.items():
            total = before.get(name)
            if total is None or getattr(total, "shape", ()) != values.shape[1:]:
                total, self.missed[name] = 0.0, self.examples
            for value, factor in zip(by_step(values), factors, strict=True):
                total = total + value * factor
            self.sums[name] = total
        for factor in factors:
            self.examples += factor

    def result(self, prefix: str = "") -> Entry:
        names = sorted(self.sums, key=lambda name: name != "loss")
        weights = {name: self.examples - self.missed.get(name, 0) for name in names}
        return {prefix + name: self.sums[name] / (weights[name] or math.nan) for name in names}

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
        is_entry_due: `current` is complete, and has yet to be evaluated and entered.
        best_epoch: The index in `history` of the best value of the metric that `patience` watches.
        best_step: The steps that had been taken at that entry.
        patience_from: The index in `history` from which entries count for `patience`.
        tail: The entry for `current`, if the run ended between two entries. It is kept apart, so
            that a longer run can go on as if there had been no end.
        length: The `epochs` and `steps` of the call that came this far.
        stopped: That `length`, if the callback stopped the run.
        is_callback_due: The callback raised an error at the last entry, and so gave no answer.
        is_out_of_data: A stream ended before `steps`, and the run with it.
        position: The loader's own account of where it was in the current pass.
        position_step: The step of the pass at which it gave that account. It may be earlier.
        loader_from: The epoch from which on the run has had this loader.
        first_pass_end: The digest of the batches of the last step of its first pass.
        last_batch: The digest of the batches of the last step.
        next_batch: The digest of the batch after those, if a callback could have changed it.
    """

    epoch: int = 0
    step_in_epoch: int = 0
    steps: int = 0
    current: Means = dataclasses.field(default_factory=Means)
    is_entry_due: bool = False
    history: History = dataclasses.field(default_factory=lambda: {"loss": []})
    best_epoch: int | None = None
    best_step: int | None = None
    patience_from: int = 0
    tail: Entry | None = None
    tail_is_best: bool = False
    length: list[int | None] | None = None
    stopped: list[int | None] | None = None
    is_callback_due: bool = False
    is_out_of_data: bool = False
    position: str | None = None
    position_step: int | None = None
    loader_from: int = 0
    first_pass_end: int | None = None
    last_batch: int | None = None
    next_batch: int | None = None

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self), default=np.ndarray.tolist))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Progress":
        def value(stored: float | list[Any]) -> Value:
            return np.array(stored) if isinstance(stored, list) else stored

        def entry(stored: dict[str, Any]) -> Entry:
            return {name: value(x) for name, x in stored.items()}

        current, tail = fields["current"], fields.get("tail")
        converted: dict[str, Any] = {
            "current": Means(**current | {"sums": entry(current["sums"])}),
            "history": {name: list(map(value, x)) for name, x in fields["history"].items()},
            "tail": tail and entry(tail),
        }
        return cls(**fields | converted)

    @property
    def entries(self) -> int:
        return len(self.history["loss"])

    def count_steps(self, count: int, in_epoch: int | None) -> None:
        """`in_epoch` is None for a loader, which alone knows where its pass ends."""
        self.steps, self.step_in_epoch = self.steps + count, self.step_in_epoch + count
        if in_epoch is not None:
            epochs, self.step_in_epoch = divmod(self.step_in_epoch, in_epoch)
            self.epoch += epochs

    def add_entry(self, metrics: Entry, is_best: bool) -> None:
        if is_best:
            self.best_epoch, self.best_step = self.entries, self.steps
        for name, value in metrics.items():
            self.history.setdefault(name, []).append(value)
        self.current, self.is_entry_due = Means(), False
        self.tail, self.tail_is_best = None, False

    def forget_best(self) -> None:
        """From now on, entries are compared only with each other."""
        self.best_epoch, self.tail_is_best, self.patience_from = None, False, self.entries

    def with_tail(self) -> "Progress":
        """As the user sees it."""
        if self.tail is None:
            return self
        whole = copy.deepcopy(self)
        whole.add_entry(self.tail, self.tail_is_best)
        return whole

    def lacks_entry(self) -> bool:
        """Whether it has steps that neither the history nor the tail covers."""
        return bool(self.current.sums) and self.tail is None

    def is_at_best(self) -> bool:
        """Whether no step has been taken since the best entry."""
        return self.best_epoch == self.entries - 1 and not self.current.sums
