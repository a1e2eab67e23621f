"""An exception keeps its frames, and they keep their arrays."""

import contextlib
import inspect
import traceback
from types import FrameType
from typing import Any

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def clear_frames(error: BaseException | None, outer: BaseException | None) -> None:
    """Drop the locals of the finished frames that `error` keeps; its traceback still prints.

    Args:
        outer: An exception that the caller was already handling, and that is left alone.
    """
    seen = {id(outer), id(None)}
    errors: list[Any] = [error]
    while errors:
        error = errors.pop()
        if error is None or id(error) in seen:
            continue
        seen.add(id(error))
        errors += error.__cause__, error.__context__
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # JAX hides its frames from a traceback, but the visible ones still lead back to them.
            with contextlib.suppress(RuntimeError):  # Raised at the first frame still running.
                link: FrameType | None = frame
                while link is not None:
                    if not _may_go_on(link):
                        link.clear()
                    link = link.f_back


def _may_go_on(frame: FrameType) -> bool:
    """Clearing a suspended generator's frame would close it, and the caller may still need it."""
    is_ours = frame.f_globals.get("__name__", "").startswith("safetrain.")
    return bool(frame.f_code.co_flags & _RESUMABLE) and not is_ours
