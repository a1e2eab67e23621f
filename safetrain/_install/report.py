"""The report: what was saved, and which of the user's lines still compile or trace again."""

import linecache
import sys
import textwrap

from safetrain._install import state, worker_reports
from safetrain._install.findings import Findings, Line


def report() -> str:
    """What `--report` prints at exit, as it stands now.

    It tells how many compiles were saved. For each line of yours that keeps compiling, or whose
    function is traced on every call, it tells what changes. Without `install()` it knows only of
    safetrain's own functions. Under `--report` it covers this process's workers too.

    Examples:
        >>> import jax.numpy as jnp, safetrain
        >>> for length in range(3, 9):
        ...     total = safetrain.jit(lambda x: jnp.full(length, x).sum())(1.0)
        >>> "went from (7,) to (8,)" in " ".join(safetrain.report().split())
        True
    """
    workers = worker_reports.of_workers()
    if "jax" not in sys.modules and not workers:
        return "This process has not imported JAX, so safetrain has nothing to report."
    made, saved, compiling, tracing = Findings.total([Findings.of_this_process(), *workers])
    parts = [f"safetrain saved about {sum(saved.values()):,} compiles, and {made:,} were made."]
    parts += [f"  {count:,} saved in {kind}" for kind, count in saved.items()]
    if workers:
        parts.append(f"That includes {len(workers):,} worker{'s' * (len(workers) > 1)}.")
    if not state.compiles and not state.is_installed:
        parts.append("Without safetrain.install(), only safetrain's own functions are counted.")
    parts.append(
        "These lines still compile again and again:"
        if compiling
        else "No line compiles again and again."
    )
    parts += [_entry(line, "compiles") for line in compiling]
    if tracing:
        parts.append("These lines compile nothing, but are slow, since each call is traced:")
    parts += [_entry(line, "traces") for line in tracing]
    return "\n".join(parts)


def print_at_exit() -> None:
    if state.reports:
        print(report(), file=sys.stderr)
    worker_reports.close_folder()


def _entry(line: Line, what: str) -> str:
    source = linecache.getline(line.file, line.number).strip()
    paragraph = textwrap.wrap(line.cause, 96, break_long_words=False, break_on_hyphens=False)
    heading = f"  {line.file}:{line.number}: {line.times:,} {what} of {line.name}"
    return "\n    ".join(filter(None, [heading, source, *paragraph]))
