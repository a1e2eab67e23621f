"""Ratios with 95% intervals, and what they allow us to say."""

import math
import statistics
from typing import NamedTuple

from scipy import stats

MARGIN = 1.1
"""The difference that a tie rules out."""

# The samples of one process cannot show how much another would differ.
_BETWEEN_PROCESSES = 1.15


class Ratio(NamedTuple):
    middle: float
    low: float = 0.0
    high: float = math.inf

    @property
    def inverse(self) -> "Ratio":
        return Ratio(1 / self.middle, 1 / self.high, 1 / self.low if self.low else math.inf)

    @property
    def outcome(self) -> str:
        """For their time over ours: "faster", "slower", "tie" or "inconclusive"."""
        if self.low > 1 or self.high < 1:
            return "faster" if self.middle > 1 else "slower"
        return "tie" if self.low >= 1 / MARGIN and self.high <= MARGIN else "inconclusive"

    @property
    def is_settled(self) -> bool:
        """Whether it is known to 5%, or to be beyond the margin. Neither favours a verdict."""
        return self.low > MARGIN or self.high < 1 / MARGIN or self.high <= self.low * MARGIN


def from_few(ratios: list[Ratio]) -> Ratio:
    """From one or two processes, which say little of their spread: all that their samples allow."""
    return Ratio(
        statistics.geometric_mean(ratio.middle for ratio in ratios),
        min(ratio.low for ratio in ratios) / _BETWEEN_PROCESSES,
        max(ratio.high for ratio in ratios) * _BETWEEN_PROCESSES,
    )


def paired(ratios: list[Ratio]) -> Ratio:
    """The geometric mean of ratios that were each measured together (Student's interval).

    A few can agree by luck, so their spread counts as no less than their own intervals imply.
    """
    logs = [math.log(ratio.middle) for ratio in ratios]
    errors = [math.log(r.high / r.low) / 4 if r.low else 0 for r in ratios]
    middle = math.exp(statistics.fmean(logs))
    if len(logs) < 2:
        return Ratio(middle)
    variance = max(statistics.variance(logs), statistics.median(errors) ** 2)
    return _around(middle, variance / len(logs), len(logs) - 1)


def unpaired(a: list[float], b: list[float]) -> Ratio | None:
    """`a / b` as a ratio of medians (Student's interval, on logarithms)."""
    if not a or not b or min(b) <= 0:
        return None
    middle = statistics.median(a) / statistics.median(b)
    if min(len(a), len(b)) < 2 or min(a) <= 0:
        return Ratio(middle)
    freedom = len(a) + len(b) - 2
    pooled = sum(statistics.variance(map(math.log, x)) * (len(x) - 1) for x in (a, b)) / freedom
    return _around(middle, pooled * (1 / len(a) + 1 / len(b)), freedom)


def _around(middle: float, variance: float, freedom: int) -> Ratio:
    margin = math.exp(stats.t.ppf(0.975, freedom) * math.sqrt(variance))
    return Ratio(middle, middle / margin, middle * margin)
