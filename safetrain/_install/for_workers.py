"""Install in the workers that `multiprocessing` spawns. A forked one has it already."""

import os
from multiprocessing import spawn

from safetrain._install import state
from safetrain._install.replacement import Replacement, replace
from safetrain._types import Function
from safetrain._whose import PACKAGE

# The worker has not been given its `sys.path` yet, which then replaces this one.
_INSTALL = "import sys; sys.path.append(root); import safetrain; safetrain.install(**options)"
_ROOT = os.path.dirname(os.path.abspath(PACKAGE))


class _InstallsWhenUnpickled:
    def __reduce__(self) -> tuple[object, ...]:
        options = {"strict": state.strict}  # Not `report`, which only the main process prints.
        return exec, (_INSTALL, {"root": _ROOT, "options": options})


def replacements() -> list[Replacement]:
    return [replace(spawn, "get_preparation_data", _with_install)]


def _with_install(original: Function) -> Function:
    """A worker unpickles this data first, before it imports the main module."""

    def get_preparation_data(name: str) -> dict[str, object]:
        return {**original(name), "safetrain": _InstallsWhenUnpickled()}

    return get_preparation_data
