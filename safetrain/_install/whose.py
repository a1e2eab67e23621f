"""Tell the user's code from a library's."""

import os
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

STACK = ("jax", "jaxlib", "flax", "optax", "safetrain")
"""Libraries, wherever they are installed."""

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SITE, _DIST = (f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist"))


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether a module's globals are those of the program that was started, or of no package."""
    package, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
    if package in STACK:
        return False
    started = getattr(sys.modules.get("__main__"), "__package__", None) or ""
    if package in ("__main__", "__mp_main__", started.partition(".")[0]):
        return True
    if not isinstance(file, str):
        return package not in sys.stdlib_module_names
    return not (_SITE in file or _DIST in file or file.startswith(_STANDARD_LIBRARY))


def users_call() -> tuple[FrameType, FrameType]:
    """The user's nearest frame, or else the outermost, and the frame that it called."""
    frame = called = sys._getframe()
    while frame.f_back is not None and not is_users(frame.f_globals):
        frame, called = frame.f_back, frame
    return frame, called
