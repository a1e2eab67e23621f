"""Tell the user's code from a library's."""

import os
import sys
import warnings
from collections.abc import Mapping
from types import FrameType

STACK = ("jax", "jaxlib", "flax", "optax", "safetrain")
"""Libraries, wherever they are installed."""

PACKAGE = os.path.dirname(__file__) + os.sep
"""The folder of safetrain's own files."""

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SITE, _DIST = (f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist"))


def is_users(namespace: Mapping[str, object]) -> bool:
    """Whether a module's globals are those of the program that was started, or of no package."""
    package, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
    if package in STACK:
        return False
    started = getattr(sys.modules.get("__main__"), "__package__", None) or ""
    if package in ("__main__", "__mp_main__", started.partition(".")[0]):
        return True
    return is_users_file(file) if isinstance(file, str) else package not in sys.stdlib_module_names


def is_users_file(file: str) -> bool:
    """Whether a source file is part of no installed package, and not of Python's own library."""
    is_installed = _SITE in file or _DIST in file
    return not (is_installed or file.startswith((_STANDARD_LIBRARY, PACKAGE, "<frozen ")))


def users_call() -> tuple[FrameType, FrameType]:
    """The user's nearest frame, or else the outermost, and the frame that it called."""
    frame = called = sys._getframe()
    while frame.f_back is not None and not is_users(frame.f_globals):
        frame, called = frame.f_back, frame
    return frame, called


def users_line() -> str:
    """The user's line that is running, such as `train.py:40`."""
    frame = users_call()[0]
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn_at_users_line(message: str, category: type[Warning]) -> None:
    frame = users_call()[0]
    file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    warnings.warn_explicit(message, category, file, frame.f_lineno, module)
