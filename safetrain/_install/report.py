"""Count compiles by the user's line that caused them, for `--report`."""

import collections
import dataclasses
import linecache
import textwrap
from collections.abc import Mapping
from types import FrameType
from typing import Any

from safetrain._compile import recompiles
from safetrain._install import state
from safetrain._whose import users_call

# A line is listed once one program has compiled in this many of its runs, or this often in all.
# A single run of `init` compiles the same operation for each shape in a model.
_RUNS, _IN_ALL = 5, 64
_FOR_CONTROL_FLOW = (
    "Its control flow is new each time, and under `vmap`, `checkpoint` or another transformation "
    "that is not rebound. Wrap the whole call in `jax.jit`."
)
_REMEDIES = {
    **dict.fromkeys(("scan", "while", "cond"), _FOR_CONTROL_FLOW),
    "integer_pow": "`x ** n` compiles for each integer `n`. Jit the step, or use a float `n`.",
}
_FOR_THE_REST = (
    "If the shapes of its arrays change, pad them to a few lengths with safetrain.pad_to_bucket. "
    "If it transforms or lowers a new function each time, build that once, or jit the whole call."
)


@dataclasses.dataclass
class _Line:
    """By the name of each program: how often it compiled, and in how many runs of the line."""

    compiles: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    runs: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    changes: dict[str, recompiles.Changes] = dataclasses.field(default_factory=dict)


_lines: dict[tuple[str, int], _Line] = collections.defaultdict(_Line)


class _Run(set[str]):
    """The programs that one call has compiled.

    It is kept in the `f_trace` of that call's frame, which is a frame's only place for a note. To
    hold the frame would keep its arrays, and the next call's frame often has the same id.
    """

    def __call__(self, *event: object) -> None:
        """A debugger that starts meanwhile calls this."""


class Noter:
    """Notes the arguments with which a function compiles, by line: it may be rebuilt each time."""

    def __init__(self, name: str) -> None:
        self._name = name

    def note(self, fn: Any, args: Any, kwargs: Any, statics: Mapping[str, Any] = {}) -> None:
        if state.reports:
            changes = _line_of(users_call()[0]).changes.setdefault(self._name, recompiles.Changes())
            changes.add(recompiles.by_name(fn, args, kwargs), statics)


def on_event(event: str, duration_secs: float, **details: str | int) -> None:
    """A listener for `jax.monitoring`."""
    if not state.reports or event != "/jax/core/compile/backend_compile_duration":
        return
    name = str(details.get("fun_name", "")).removeprefix("jit(").removesuffix(")")
    frame, called = users_call()
    called.f_trace = run = called.f_trace if called.f_trace is not None else _Run()
    line = _line_of(frame)
    line.compiles[name] += 1
    line.runs[name] += not isinstance(run, _Run) or name not in run
    if isinstance(run, _Run):
        run.add(name)


def _line_of(frame: FrameType) -> _Line:
    return _lines[frame.f_code.co_filename, frame.f_lineno]


def text() -> str:
    saved, made = recompiles.saved, sum(line.compiles.total() for line in _lines.values())
    parts = [f"safetrain saved about {saved.total():,} compiles, and {made:,} were made."]
    parts += [f"  {count:,} saved in {kind}" for kind, count in saved.most_common()]
    repeating = []
    for (file, number), line in sorted(_lines.items(), key=lambda x: -x[1].compiles.total()):
        names = [n for n, k in line.compiles.most_common() if line.runs[n] >= _RUNS or k >= _IN_ALL]
        if names:
            name = next((each for each in names if each in line.changes), names[0])
            remedy = _REMEDIES.get(name, _FOR_THE_REST)
            remedy = line.changes[name].cause() if name in line.changes else remedy
            repeating += [
                f"  {file}:{number}: {line.compiles[name]:,} compiles of {name}",
                f"    {linecache.getline(file, number).strip()}",
                textwrap.fill(remedy, 100, initial_indent="    ", subsequent_indent="    "),
            ]
    heading = "These lines still compile" if repeating else "No line compiles"
    return "\n".join([*parts, f"{heading} again and again{':' if repeating else '.'}", *repeating])
