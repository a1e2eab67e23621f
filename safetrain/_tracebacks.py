"""Keep our frames out of a program's tracebacks. JAX has no public way to add to its own filter."""

import sys
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from safetrain._whose import PACKAGE

P = ParamSpec("P")
T = TypeVar("T")


def hiding_our_frames(fn: Callable[P, T]) -> Callable[P, T]:
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            error.__traceback__ = filtered(error.__traceback__)
            raise

    return call


def filtered(first: TracebackType | None) -> TracebackType | None:
    """The traceback with our frames treated as `JAX_TRACEBACK_FILTERING` says JAX's are."""
    mode = getattr(getattr(sys.modules.get("jax"), "config", None), "jax_traceback_filtering", "")
    entries, entry = [], first
    while entry is not None:
        if not is_ours(entry):
            entries.append(entry)
        elif mode == "tracebackhide":
            entry.tb_frame.f_locals["__tracebackhide__"] = True
        entry = entry.tb_next
    if mode in ("off", "tracebackhide"):
        return first
    result = None
    for each in reversed(entries):
        result = TracebackType(result, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return result


def is_ours(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_filename.startswith(PACKAGE)
