"""Install in the workers that `multiprocessing` spawns. A forked one has it already.

The environment does that too, but not under `python -I`, nor through a fork server that is older
than the installation.
"""

import os
from multiprocessing import spawn

from safetrain._install.environment import options_for_workers
from safetrain._install.replacement import Replacement, replace
from safetrain._types import Function
from safetrain._whose import PACKAGE

# The worker has not been given its `sys.path` yet, which then replaces this one.
_INSTALL = """
import sys
sys.path.append(root)
from safetrain._install.rebinding import install_in_worker
install_in_worker(options)
"""
_ROOT = os.path.dirname(os.path.abspath(PACKAGE))


class _InstallsWhenUnpickled:
    def __reduce__(self) -> tuple[object, ...]:
        return exec, (_INSTALL, {"root": _ROOT, "options": options_for_workers()})


def replacements() -> list[Replacement]:
    return [replace(spawn, "get_preparation_data", _with_install)]


def _with_install(original: Function) -> Function:
    """A worker unpickles this data first, before it imports the main module."""

    def get_preparation_data(name: str) -> dict[str, object]:
        return {**original(name), "safetrain": _InstallsWhenUnpickled()}

    return get_preparation_data
