"""What a case declares. Like all that workers import, this also runs on Python 3.10."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
GIB = 1 << 30
FIRST_CALL_METRICS = frozenset({"first", "compile", "xla"})
PEAK_METRICS = frozenset({"first_peak", "compile_peak", "peak", "array_peak"})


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
        steps: How many to time, after `warm_up` more. None, with `check_early`, is as many as make
            each sample long enough to time.
        stride: How many of the case's units each of those steps does, such as an epoch's updates.
        check: Numbers that every variant must agree on. It is given the last step's result.
        check_early: Take them after the warm-up, where the last results cannot be compared. The
            warm-up must then be long enough for an optimizer to have done all that it does.
        compile: Compiles ahead of time. Timed instead of the first step.
        extras: Further figures, by name.
    """

    step: Callable[[int], Any]
    steps: int | None
    check: Callable[[Any], Any] = lambda result: result
    check_early: bool = False
    warm_up: int = 2
    compile: Callable[[], Any] | None = None
    extras: Callable[[], dict[str, Any]] = dict
    stride: int = 1


@dataclasses.dataclass(frozen=True)
class Target:
    """A bound on one of safetrain's metrics, or on its ratio to another variant's.

    `versus` is a variant, or `"setting:variant"`, or `"expert"` for whichever of upstream's is best
    by that metric. With `difference`, the bound is on how much more ours is than that variant's.
    """

    text: str
    metric: str
    at_most: float
    versus: str | None = None
    setting: str = ""
    variant: str = "safetrain"
    difference: bool = False


@dataclasses.dataclass(frozen=True)
class Headline:
    """A case's row in the summary table. `memory` is the metric that the row shows."""

    label: str
    setting: str = ""
    memory: str = "kept"


@dataclasses.dataclass(frozen=True)
class Case:
    """A comparison. The module's `build(variant, size, setting)` makes its workloads.

    Attributes:
        variants: Labels by name. "common" is upstream as commonly written, and "safetrain" is the
            least change to ours. Others that start with "safetrain" use it as well as it can
            be used, and the rest are the forms that an upstream expert would try.
        unit: What one step is.
        columns: The metrics worth a column.
        plot: "rss" for memory over steps, or metrics to draw as bars.
        only: For a variant, the settings that it has.
        unchecked: Variants that are not meant to compute the same thing.
        side_by_side: It is about compiles or memory, so on a GPU box its workers may overlap.
        large_arrays: They come and go, and the C allocator would keep their space. So host memory
            is read in a process of its own, whose allocator returns it at a cost in time.
        gib: About how much memory a worker needs, which decides whether they can take turns.
    """

    title: str
    variants: dict[str, str]
    unit: str = "step"
    settings: tuple[str, ...] = ("",)
    columns: tuple[str, ...] = ("time", "compiles", "kept", "live_slope")
    plot: tuple[str, ...] = ("rss",)
    targets: tuple[Target, ...] = ()
    only: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    unchecked: tuple[str, ...] = ()
    tolerance: float = 1e-3
    repeats: int | None = None
    seconds: int = 300
    in_quick: bool = False
    side_by_side: bool = False
    headline: Headline | None = None
    large_arrays: bool = False
    gib: int = 1


class Unavailable(Exception):
    """An optional package that a variant needs is not installed."""


class _Safetrain:
    """Imported on first use, so that upstream's variants run without it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module("safetrain"), name)


safetrain: Any = _Safetrain()
