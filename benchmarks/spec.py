"""What a case declares. Like all that workers import, this also runs on Python 3.10."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
GIB = 1 << 30


@dataclasses.dataclass(frozen=True)
class Size:
    """How large to make a workload. `device_bytes` is a GPU's memory, and None on the CPU."""

    quick: bool
    device_bytes: int | None = None

    def pick(self, quick: T, cpu: T, gpu: T | None = None) -> T:
        if self.quick:
            return quick
        return cpu if self.device_bytes is None or gpu is None else gpu

    @property
    def room(self) -> int:
        """1 up to a 16 GiB card, 2 up to 32 GiB, then 4: what to multiply a GPU batch by."""
        return 1 << sum((self.device_bytes or 0) > limit * GIB for limit in (16, 32))


@dataclasses.dataclass
class Workload:
    """One variant, ready to be timed.

    Attributes:
        step: Does step `i`, and returns arrays to wait for.
        steps: How many to time, after `warm_up` more.
        check: Numbers that every variant must agree on. It is given the last step's result.
        check_early: Take them after the warm-up, where the last results cannot be compared.
        compile: Compiles ahead of time. Timed instead of the first step.
        extras: Further figures, by name.
    """

    step: Callable[[int], Any]
    steps: int
    check: Callable[[Any], Any] = lambda result: result
    check_early: bool = False
    warm_up: int = 2
    compile: Callable[[], Any] | None = None
    extras: Callable[[], dict[str, Any]] = dict


@dataclasses.dataclass(frozen=True)
class Target:
    """A bound on one of safetrain's metrics, or on its ratio to another variant's.

    `versus` is a variant, or `"setting:variant"`. With `difference`, the bound is on how much
    more ours is than that variant's.
    """

    text: str
    metric: str
    at_most: float
    versus: str | None = None
    setting: str = ""
    variant: str = "safetrain"
    difference: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    """A comparison. The module's `build(variant, size, setting)` makes its workloads.

    Attributes:
        variants: Labels by name. "common" and "well" are upstream's; "safetrain..." are ours.
        unit: What one step is.
        columns: The metrics worth a column.
        plot: "rss" for memory over steps, or metrics to draw as bars.
        only: For a variant, the settings that it has.
        unchecked: Variants that are not meant to compute the same thing.
        side_by_side: It is about compiles or memory, so on a GPU box its workers may overlap.
    """

    title: str
    variants: dict[str, str]
    unit: str = "step"
    settings: tuple[str, ...] = ("",)
    columns: tuple[str, ...] = ("time", "compiles", "rss_slope", "live_slope")
    plot: tuple[str, ...] = ("rss",)
    targets: tuple[Target, ...] = ()
    only: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    unchecked: tuple[str, ...] = ()
    tolerance: float = 1e-3
    repeats: int | None = None
    seconds: int = 300
    in_quick: bool = False
    side_by_side: bool = False


class Unavailable(Exception):
    """An optional package that a variant needs is not installed."""


class _Safetrain:
    """Imported on first use, so that upstream's variants run without it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module("safetrain"), name)


safetrain: Any = _Safetrain()
