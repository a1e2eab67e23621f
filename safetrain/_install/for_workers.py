"""Install in the workers that `multiprocessing` spawns. A forked one has it already."""

from multiprocessing import spawn
from typing import Any

from safetrain._install import state
from safetrain._install.replacement import Function, Replacement, replace

# The worker has not yet been given `sys.path`, on which safetrain may be.
_INSTALL = "import sys; sys.path[:] = path; import safetrain; safetrain.install(strict=strict)"


class _InstallsWhenUnpickled:
    def __init__(self, path: list[str]) -> None:
        self._names = {"path": path, "strict": state.strict}

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_INSTALL, self._names)


def replacements() -> list[Replacement]:
    return [replace(spawn, "get_preparation_data", _with_install)]


def _with_install(original: Function) -> Function:
    """A worker unpickles this data first, before it imports the main module."""

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        return {**data, "safetrain": _InstallsWhenUnpickled(data["sys_path"])}

    return get_preparation_data
