"""Install in the workers that `multiprocessing` spawns. A forked one has it already."""

import os
from multiprocessing import spawn
from typing import Any

import safetrain
from safetrain._install import state
from safetrain._install.replacement import Function, Replacement, replace

# The worker has not been given its `sys.path` yet, which then replaces this one.
_INSTALL = "import sys; sys.path.append(root); import safetrain; safetrain.install(strict=strict)"
_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(safetrain.__file__)))


class _InstallsWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_INSTALL, {"root": _ROOT, "strict": state.strict})


def replacements() -> list[Replacement]:
    return [replace(spawn, "get_preparation_data", _with_install)]


def _with_install(original: Function) -> Function:
    """A worker unpickles this data first, before it imports the main module."""

    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**original(name), "safetrain": _InstallsWhenUnpickled()}

    return get_preparation_data
