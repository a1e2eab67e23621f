"""Hand the installation down to every Python that this process starts.

`PYTHONPATH` leads such a Python to `startup/sitecustomize.py`, which installs if `SAFETRAIN_PYTHON`
names that very Python, with the options in `SAFETRAIN_OPTIONS`.
"""

import ast
import os
import sys

from safetrain._install import state

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_INHERITED = "strict", "cache", "report_folder"


def options_for_workers() -> str:
    return ascii({name: getattr(state, name) for name in _INHERITED})


def take_options(options: str) -> None:
    """Undo `options_for_workers`, in the worker."""
    vars(state).update(ast.literal_eval(options))


def update_environment() -> None:
    """Make the environment say how safetrain is installed, or as it was if it is not."""
    old = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    path = [_STARTUP] * state.is_installed + [entry for entry in old if entry != _STARTUP]
    if state.is_installed:
        os.environ["SAFETRAIN_PYTHON"] = f"{os.path.realpath(sys.prefix)} {sys.version}"
        os.environ["SAFETRAIN_OPTIONS"] = options_for_workers()
    else:
        os.environ.pop("SAFETRAIN_PYTHON", None)
        os.environ.pop("SAFETRAIN_OPTIONS", None)
    if path:
        os.environ["PYTHONPATH"] = os.pathsep.join(path)
    elif old:
        del os.environ["PYTHONPATH"]
