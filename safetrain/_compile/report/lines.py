"""What each line of the user's has compiled and traced, and whether that looks like a fault."""

import collections
import contextlib
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import NamedTuple, cast

import jax
from jax.extend.core import Jaxpr, Literal, Var

from safetrain._compile.cache import CACHE
from safetrain._compile.fingerprint import obstacle_to_sharing
from safetrain._compile.numbers.literals import Pattern
from safetrain._compile.report import changes
from safetrain._compile.report.changes import Change, Outlook
from safetrain._compile.report.descriptions import Description, steps_of
from safetrain._compile.table import Table
from safetrain._jax import jaxprs
from safetrain._jax.jaxprs import AnyJaxpr
from safetrain._whose import users_call

# A line compiles again and again after this many of its runs have compiled: few if nothing suggests
# that it will end, and more if something does. A loop inside a library makes one long run.
_ENDLESS_RUNS, _ENDLESS_UNJITTED_RUNS, _ANY_RUNS, _IN_ONE_RUN = 5, 8, 16, 64
# How many shapes a model's weights may have: that differ in one length alone, and in all.
_MOST_WIDTHS, _MOST_WEIGHT_SHAPES = 32, 200
_TRACES_IN_A_ROW = 8
_MOST_LINES, _MOST_BYTES = 4096, 32 << 20
_log = logging.getLogger("safetrain")


class Site(NamedTuple):
    """A function or an operation, at a line. Unless `is_ours`, JAX compiles it by itself."""

    file: str
    line: int
    name: str
    is_ours: bool


class _Sizes(NamedTuple):
    """The numbers of elements that a program's arrays have."""

    inputs: frozenset[int]
    results: frozenset[int]


class _Run(set[Site]):
    """The sites at which one call has compiled.

    It is kept in the `f_trace` of that call's frame, which is a frame's only place for a note. To
    hold the frame would keep its arrays, and the next call's frame often has the same id.
    """

    def __call__(self, *event: object) -> None:
        """A debugger that starts meanwhile calls this."""


class Usage:
    """Counts the calls of one function that needed neither a trace nor a compile."""

    repeated_calls = 0


class Record:
    """What has happened at one site.

    Attributes:
        change: The cause of its latest compile, if that is known.
        traces: How many calls in a row were traced, and compiled nothing. `trace_change` is why.
    """

    def __init__(self, site: Site) -> None:
        self.site, self.nbytes = site, 0
        self.compiles = self.traces = self._runs = self._endless_runs = 0
        self.change: Change | None = None
        self.trace_change: Change | None = None
        self._has_compiled_often = False
        # One line can run several programs of one name, such as a loop and its derivative.
        self._latest: collections.deque[Description] = collections.deque(maxlen=4)
        self._sizes: list[_Sizes] = []
        self._last_trace: Description | None = None
        # The function that was last noted here, and its count of repeated calls at that time.
        self._usage, self._repeated_calls = Usage(), 0
        self._calls = self._calls_at_last_compile = 0

    @property
    def keeps_compiling(self) -> bool:
        """Not if it compiled a few programs, and has since made more calls than it had before."""
        calls = self._calls + self._unnoted_calls()
        has_settled = self.compiles < _ANY_RUNS and calls > 2 * self._calls_at_last_compile
        return self._has_compiled_often and not has_settled

    @property
    def keeps_tracing(self) -> bool:
        return self.traces >= _TRACES_IN_A_ROW and not self._unnoted_calls()

    def _unnoted_calls(self) -> int:
        return self._usage.repeated_calls - self._repeated_calls

    def count_call(self, usage: Usage) -> None:
        """Count a call that is traced or compiled, and the repeated calls since the last such."""
        if self._unnoted_calls():
            self.traces = 0
        self._calls += self._unnoted_calls() + 1
        self._usage, self._repeated_calls = usage, usage.repeated_calls

    def add_trace(self, new: Description, usage: Usage) -> None:
        """Note a call of a jitted function that was traced, and found its program in the cache."""
        last, self._last_trace = self._last_trace, new
        if usage is not self._usage:
            remedy = "Jit it once, outside the loop, and pass what changes as arguments."
            self.trace_change = Change("it is a new function each time", remedy)
        elif last is not None:
            self.trace_change = changes.between_calls(last.facts, new.facts)
        self.count_call(usage)
        self.traces += 1

    def add_compile(
        self, new: Description, jaxpr: "AnyJaxpr | None", pattern: Pattern, is_new_run: bool
    ) -> Change | None:
        """Note a compile, and return how it differs from the most alike of the latest programs."""
        # Most lines compile once, and need not pay for a description of the program.
        is_wanted = self.compiles or _log.isEnabledFor(logging.DEBUG)
        steps = steps_of(jaxpr, iter(pattern)) if is_wanted and jaxpr is not None else []
        new.steps, change = [step for step, _ in steps] or None, None
        if steps and self.site.is_ours:
            new.obstacle, new.generation = obstacle_to_sharing(cast(Jaxpr, jaxpr)), CACHE.generation
        if self._latest:
            old = min(reversed(self._latest), key=new.distance)
            change = changes.between_programs(old, new, [eqn for _, eqn in steps])
            _log.debug("%s:%d compiles %s again. %s", *self.site[:3], change or NO_CHANGE)
        self._latest.append(new)
        self.nbytes = sum(each.nbytes for each in self._latest)
        outlook = Outlook.ENDLESS if change is None else change.outlook
        if outlook is not Outlook.FEW or self.change is None or not self._has_compiled_often:
            self.change = change
        self.compiles, self._calls_at_last_compile = self.compiles + 1, self._calls
        self._runs += is_new_run
        is_endless = outlook is Outlook.ENDLESS or (outlook is Outlook.LAYERS and self.site.is_ours)
        self._endless_runs += is_new_run and is_endless
        if not self._has_compiled_often:
            self._sizes.append(_sizes_of(jaxpr))
            few = _ENDLESS_RUNS if self.site.is_ours else _ENDLESS_UNJITTED_RUNS
            is_often = self._endless_runs >= few or self._runs >= _ANY_RUNS
            is_often |= self.compiles >= _IN_ONE_RUN
            self._has_compiled_often = is_often and not self._serves_weights()
        return change

    def _serves_weights(self) -> bool:
        """Whether most of its programs are for arrays that still live, as a model's weights do.

        A dataset or a list of results lives on too. But it has more lengths than a model has
        widths, and it is given to a jitted function, where weights are made by one.
        """
        if self._endless_runs > _MOST_WIDTHS or self.compiles > _MOST_WEIGHT_SHAPES:
            return False
        if self.site.is_ours and len({each.inputs for each in self._sizes}) > 1:
            return False
        sizes = [each.inputs | each.results for each in self._sizes]
        living = {array.size for array in jax.live_arrays()} - frozenset.intersection(*sizes)
        return 2 * len({each for each in sizes if not living.isdisjoint(each)}) >= len(sizes)


NO_CHANGE = "safetrain could not tell what changed."


class _ThisThread(threading.local):
    """`is_noted`: the next program that JAX compiles is ours, and has been noted already."""

    is_noted = False


_THREAD = _ThisThread()
_LOCK = threading.RLock()
_records = Table[Record](_MOST_LINES)

trace_listeners: list[Callable[[], None]] = []
"""Each is called after `note_trace`. JAX's monitoring has an event for a compile, but none here."""


def _here(name: str, is_ours: bool) -> tuple[Record, FrameType]:
    """The record of `name` at the user's line that is running, and the frame which that called."""
    frame, called = users_call()
    file = frame.f_code.co_filename
    if file == "<dynamic-code>":  # cloudpickle has sent a function of the script to this worker.
        file = frame.f_globals.get("__file__", file)
    site = Site(file, frame.f_lineno, name, is_ours)
    return _records.put(site, _records.get(site) or Record(site)), called


@contextlib.contextmanager
def noted_already(compiles: bool) -> Iterator[None]:
    """For the call of a program. If it `compiles`, `note_compile_by_jax` skips that compile."""
    _THREAD.is_noted = compiles
    try:
        yield
    finally:
        _THREAD.is_noted = False


def note_compile_by_jax(name: str) -> None:
    """Note the program that JAX has just compiled, unless it is one of the cache's."""
    if _THREAD.is_noted:
        _THREAD.is_noted = False
    else:
        note_compile(name, Description({}), jaxprs.being_compiled())


def note_compile(
    name: str,
    new: Description,
    jaxpr: "AnyJaxpr | None",
    pattern: Pattern = (),
    usage: Usage | None = None,
) -> Change | None:
    """Note a compile at the user's line that is running, and return its cause if that is known.

    Args:
        usage: That of the function, unless JAX compiles it by itself.
    """
    with _LOCK:
        record, called = _here(name, usage is not None)
        record.count_call(usage or Usage())
        run = called.f_trace = _Run() if called.f_trace is None else called.f_trace
        is_new_run = not isinstance(run, _Run) or record.site not in run
        if isinstance(run, _Run):
            run.add(record.site)
        change = record.add_compile(new, jaxpr, pattern, is_new_run)
        _records.trim(_MOST_BYTES)
        return change


def note_trace(name: str, new: Description, usage: Usage, is_jitted: bool) -> None:
    """Note a trace that compiled nothing. That is a fault only for a jitted function."""
    with _LOCK:
        record = _here(name, True)[0]
        if is_jitted:
            record.add_trace(new, usage)
        else:
            record.count_call(usage)
    for listener in trace_listeners:
        listener()


def forget() -> None:
    _records.clear()


def records() -> list[Record]:
    with _LOCK:
        return _records.values()


def _sizes_of(jaxpr: "AnyJaxpr | None") -> _Sizes:
    def sizes(atoms: Iterable[Var | Literal]) -> frozenset[int]:
        return frozenset(math.prod(getattr(atom.aval, "shape", ())) for atom in atoms)

    body = None if jaxpr is None else jaxprs.open_jaxpr(jaxpr)[0]
    return _Sizes(sizes(body.invars if body else ()), sizes(body.outvars if body else ()))
