"""How far a fit has come. A checkpoint holds it as JSON."""

import copy
import dataclasses
import json
import math
from typing import Any

import numpy as np

from safetrain._training.result import FitResult
from safetrain._types import PyTree

Value = float | np.ndarray
"""The value of a metric: a number, or for a metric such as a confusion matrix, an array."""

Entry = dict[str, Value]
"""One entry of the history: the mean of each metric over a stretch of steps."""

Measured = tuple[dict[str, np.ndarray], np.ndarray]
"""The metrics of some steps, and the weights of those steps. Each array has a row for each step."""


def by_step(values: np.ndarray) -> list[Value]:
    """The rows of one metric in a `Measured`."""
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


@dataclasses.dataclass
class Progress:
    """The steps taken, and their history. The fields, in this order, are in a checkpoint's record.

    Those from `position` on serve only to bring a loader back to its place when the run resumes.

    Attributes:
        epoch: The number of finished passes over the data.
        current: The means since the last entry of `history`.
        is_entry_due: `current` is complete, and has yet to be evaluated and entered.
        best_epoch: The index in `history` of the best value of the metric that `patience` watches.
        best_step: The steps that had been taken at the best entry.
        patience_from: The index in `history` from which entries count for `patience`.
        tail: The entry for `current`, if the run ended between two entries. It is kept apart, so
            that a longer run can go on as if there had been no end.
        length: The `epochs` and `steps` of the call that came this far.
        stopped: That call's `length`, if the callback stopped the run.
        is_callback_due: The callback raised an error at the last entry, and so gave no answer.
        is_out_of_data: A stream ended before `steps`, and the run with it.
        position: What the loader's `get_state` said in the current pass, as a Python literal.
        position_step: The step of the pass that `position` is for. It may be an earlier step.
        loader_from: The epoch from which on the run has had this loader.
        first_pass_end: The digest of the batches of the last step of that epoch.
        last_batch: The digest of the batches of the last step.
        next_batch: The digest of the next step's first batch, if a callback could have changed it.
    """

    epoch: int = 0
    step_in_epoch: int = 0
    steps: int = 0
    current: Means = dataclasses.field(default_factory=Means)
    is_entry_due: bool = False
    history: dict[str, list[Value]] = dataclasses.field(default_factory=lambda: {"loss": []})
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

    def to_json(self) -> dict[str, object]:
        return json.loads(json.dumps(dataclasses.asdict(self), default=np.ndarray.tolist))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Progress":
        def value(stored: float | list[object]) -> Value:
            return np.array(stored) if isinstance(stored, list) else stored

        def entry(stored: dict[str, float | list[object]]) -> Entry:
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

    def with_tail(self) -> "Progress":
        """This progress as the user sees it, with the tail as the last entry of the history."""
        if self.tail is None:
            return self
        whole = copy.deepcopy(self)
        whole.add_entry(self.tail, self.tail_is_best)
        return whole

    def result(self, params: PyTree, model_state: PyTree, opt_state: PyTree) -> FitResult:
        seen = self.with_tail()
        return FitResult(params, seen.history, model_state, seen.steps, seen.best_epoch, opt_state)

    def lacks_entry(self) -> bool:
        """Whether there are steps that neither the history nor the tail covers."""
        return bool(self.current.sums) and self.tail is None

    def is_at_best(self) -> bool:
        """Whether no step has been taken since the best entry."""
        return self.best_epoch == self.entries - 1 and not self.current.sums
