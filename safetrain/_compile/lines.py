"""What each line of the user's has compiled and traced, and whether that looks like a fault."""

import collections
import itertools
import logging
import math
import threading
from types import FrameType
from typing import NamedTuple

import jax

from safetrain._compile import changes
from safetrain._compile.changes import Change, Outlook
from safetrain._compile.descriptions import Description, steps_of
from safetrain._compile.numbers import Pattern
from safetrain._compile.recent import Recent
from safetrain._jax import jaxprs
from safetrain._jax.jaxprs import AnyJaxpr
from safetrain._whose import users_call

# A line compiles again and again after this many of its runs have compiled: few if nothing suggests
# that it will end, and more if something does. A loop inside a library makes one long run.
_ENDLESS_RUNS, _ANY_RUNS, _IN_ONE_RUN = 5, 16, 64
_MOST_WEIGHT_SHAPES = 200
_TRACES_IN_A_ROW = 8
_MOST_LINES, _MOST_BYTES = 4096, 32 << 20
_log = logging.getLogger("safetrain")


class Site(NamedTuple):
    """A function or an operation, at a line. Unless `is_ours`, JAX compiles it by itself."""

    file: str
    line: int
    name: str
    is_ours: bool


class _Run(set[Site]):
    """The sites at which one call has compiled.

    It is kept in the `f_trace` of that call's frame, which is a frame's only place for a note. To
    hold the frame would keep its arrays, and the next call's frame often has the same id.
    """

    def __call__(self, *event: object) -> None:
        """A debugger that starts meanwhile calls this."""


class Record:
    """What has happened at one site.

    Attributes:
        keeps_compiling: It belongs in the report. `change` is then its latest known cause.
        traces: How many calls in a row were traced, and compiled nothing. `trace_change` is why.
    """

    def __init__(self, site: Site) -> None:
        self.site, self.nbytes = site, 0
        self.compiles = self.traces = self._runs = self._endless_runs = 0
        self.keeps_compiling = False
        self.change: Change | None = None
        self.trace_change: Change | None = None
        # One line can run several programs of one name, such as a loop and its derivative.
        self._latest: collections.deque[Description] = collections.deque(maxlen=4)
        self._sizes: list[frozenset[int]] = []
        self._last_trace: tuple[Description, Usage] | None = None

    @property
    def keeps_tracing(self) -> bool:
        return self.traces >= _TRACES_IN_A_ROW

    def add_trace(self, new: Description, usage: "Usage") -> None:
        """Note a call that was traced, and found its program in the cache."""
        last, self._last_trace = self._last_trace, (new, usage)
        if last is None or last[1].was_reused:
            self.traces = 1
            return
        self.traces += 1
        self.trace_change = changes.between_calls(last[0].facts, new.facts)
        if last[1] is not usage:
            remedy = "Jit it once, outside the loop, and pass what changes as arguments."
            self.trace_change = Change("it is a new function each time", remedy)

    def add_compile(
        self, new: Description, jaxpr: "AnyJaxpr | None", pattern: Pattern, is_new_run: bool
    ) -> Change | None:
        """Note a compile, and return how it differs from the most alike of the latest programs."""
        # Most lines compile once, and need not pay for a description of the program.
        is_wanted = self.compiles or _log.isEnabledFor(logging.DEBUG)
        steps = steps_of(jaxpr, iter(pattern)) if is_wanted and jaxpr is not None else []
        new.steps, change = [step for step, _ in steps] or None, None
        if self._latest:
            old = min(reversed(self._latest), key=new.distance)
            change = changes.between_programs(old, new, [eqn for _, eqn in steps])
            _log.debug("%s:%d compiles %s again. %s", *self.site[:3], change or NO_CHANGE)
        self._latest.append(new)
        self.nbytes = sum(each.nbytes for each in self._latest)
        outlook = Outlook.ENDLESS if change is None else change.outlook
        if outlook is not Outlook.FEW or self.change is None or not self.keeps_compiling:
            self.change = change
        self.compiles += 1
        self._runs += is_new_run
        is_endless = outlook is Outlook.ENDLESS or (outlook is Outlook.LAYERS and self.site.is_ours)
        self._endless_runs += is_new_run and is_endless
        if not self.keeps_compiling:
            self._sizes.append(_sizes_of(jaxpr))
            is_often = self._endless_runs >= _ENDLESS_RUNS or self._runs >= _ANY_RUNS
            is_often |= self.compiles >= _IN_ONE_RUN
            self.keeps_compiling = is_often and not self._serves_living_arrays()
        return change

    def _serves_living_arrays(self) -> bool:
        """Whether most of its programs are for arrays that still live, as a model's weights do.

        Those shapes are as many as the model has. A batch of a new length is soon dropped.
        """
        if len(self._sizes) > _MOST_WEIGHT_SHAPES:
            return False
        living = {array.size for array in jax.live_arrays()} - frozenset.intersection(*self._sizes)
        served = {sizes for sizes in self._sizes if not living.isdisjoint(sizes)}
        return 2 * len(served) >= len(self._sizes)


class Usage:
    """Whether a function has been called without a trace, since it was last traced."""

    was_reused = False


NO_CHANGE = "safetrain sees no difference in its arguments, operations or numbers."
lock = threading.RLock()
_records: Recent[Record] = Recent()


def _here(name: str, is_ours: bool) -> tuple[Record, FrameType]:
    """The record of `name` at the user's line that is running, and the frame which that called."""
    frame, called = users_call()
    site = Site(frame.f_code.co_filename, frame.f_lineno, name, is_ours)
    _records.put(site, record := _records.get(site) or Record(site))
    _records.trim(_MOST_LINES, _MOST_BYTES)
    return record, called


def note_compile(
    name: str, new: Description, jaxpr: "AnyJaxpr | None", pattern: Pattern = (), *, is_ours: bool
) -> Change | None:
    """Note a compile at the user's line that is running, and return its cause if that is known."""
    with lock:
        record, called = _here(name, is_ours)
        run = called.f_trace = _Run() if called.f_trace is None else called.f_trace
        is_new_run = not isinstance(run, _Run) or record.site not in run
        if isinstance(run, _Run):
            run.add(record.site)
        return record.add_compile(new, jaxpr, pattern, is_new_run)


def note_trace(name: str, new: Description, usage: Usage) -> None:
    """Likewise, for a trace that compiled nothing."""
    with lock:
        _here(name, True)[0].add_trace(new, usage)


def records() -> list[Record]:
    with lock:
        return _records.values()


def _sizes_of(jaxpr: "AnyJaxpr | None") -> frozenset[int]:
    """The number of elements of each of a program's inputs and results."""
    if jaxpr is None:
        return frozenset()
    body = jaxprs.open_jaxpr(jaxpr)[0]
    atoms = itertools.chain(body.invars, body.outvars)
    return frozenset(math.prod(getattr(atom.aval, "shape", ())) for atom in atoms)
