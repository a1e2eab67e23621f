"""List the installed Optax's names for editors and type checkers: `python -m tools.stubs`.

The stubs only re-export, so signatures and docstrings come from Optax itself. A name newer than
them still works, and still type-checks through `__getattr__`.
"""

import types
from collections.abc import Iterator
from pathlib import Path

import optax

from safetrain._optimizers.namespace import is_submodule

ROOT = Path(__file__).parent.parent / "safetrain" / "optax"


def stubs(module: types.ModuleType = optax, path: Path = ROOT) -> Iterator[tuple[Path, str]]:
    public = {name: v for name, v in sorted(vars(module).items()) if not name.startswith("_")}
    inner = {name: value for name, value in public.items() if is_submodule(value, module)}
    lines = ["# Written by `python -m tools.stubs`.", "from typing import Any as _Any", ""]
    lines += [f"from . import {name} as {name}" for name in inner]
    lines += [f"from {module.__name__} import ("]
    lines += [
        f"    {name} as {name},"
        for name, value in public.items()
        if not isinstance(value, types.ModuleType)
    ]
    lines = lines[:-1] if lines[-1].endswith("(") else [*lines, ")"]
    lines += ["", "def __getattr__(name: str) -> _Any: ...", ""]
    yield path / "__init__.pyi" if inner else path.with_suffix(".pyi"), "\n".join(lines)
    for name, value in inner.items():
        yield from stubs(value, path / name)


if __name__ == "__main__":
    for file, text in stubs():
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
