"""The report: what was saved, and which of the user's lines still compile or trace again."""

import linecache
import sys
import textwrap
from typing import TYPE_CHECKING

from safetrain._install import state

if TYPE_CHECKING:
    from safetrain._compile.report.lines import Record

_OUTSIDE_THE_CACHE = (
    "JAX compiles it outside safetrain's cache, as it does for `lower`, `pmap`, an un-jitted "
    "`shard_map`, and a transformation of a jitted function that cannot be shared."
)


def report() -> str:
    """What `--report` prints at exit, as it stands now.

    It tells how many compiles were saved. For each line of yours that keeps compiling, or whose
    function is traced on every call, it tells what changes. Without `install()` it knows only of
    safetrain's own functions.

    Examples:
        >>> import jax.numpy as jnp, safetrain
        >>> for length in range(3, 9):
        ...     total = safetrain.jit(lambda x: jnp.full(length, x).sum())(1.0)
        >>> "went from (7,) to (8,)" in " ".join(safetrain.report().split())
        True
    """
    if "jax" not in sys.modules:  # Importing it now would be slow, and at exit it can fail.
        return "This process has not imported JAX, so safetrain has nothing to report."
    from safetrain._compile.cache import CACHE
    from safetrain._compile.report import lines

    records, saved = lines.records(), CACHE.saved
    made = state.compiles or sum(each.compiles for each in records)
    parts = [f"safetrain saved about {saved.total():,} compiles, and {made:,} were made."]
    parts += [f"  {count:,} saved in {kind}" for kind, count in saved.most_common()]
    if not state.compiles and not state.is_installed:
        parts.append("Without safetrain.install(), only safetrain's own functions are counted.")

    # One entry for each line. We know more of our own programs, and JAX's often follow from them.
    compiling: dict[tuple[str, int], Record] = {}
    for each in sorted(records, key=lambda each: (each.site.is_ours, each.compiles), reverse=True):
        if each.keeps_compiling:
            compiling.setdefault(each.site[:2], each)
    parts.append(
        "These lines still compile again and again:"
        if compiling
        else "No line compiles again and again."
    )
    for each in sorted(compiling.values(), key=lambda each: -each.compiles):
        unknown = lines.NO_CHANGE if each.site.is_ours else _OUTSIDE_THE_CACHE
        parts += _entry(each, f"{each.compiles:,} compiles", str(each.change or unknown))

    tracing = [each for each in records if each.keeps_tracing and each.site[:2] not in compiling]
    if tracing:
        parts.append("These lines compile nothing, but are slow, since each call is traced:")
    for each in sorted(tracing, key=lambda each: -each.traces):
        parts += _entry(each, f"{each.traces:,} traces", str(each.trace_change or ""))
    return "\n".join(parts)


def _entry(record: "Record", count: str, cause: str) -> list[str]:
    file, line, name, _ = record.site
    source = linecache.getline(file, line).strip()
    paragraph = textwrap.wrap(cause, 96, break_long_words=False, break_on_hyphens=False)
    details = [source, *paragraph] if source else paragraph
    return [f"  {file}:{line}: {count} of {name}", *(f"    {each}" for each in details)]
