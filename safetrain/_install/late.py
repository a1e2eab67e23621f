"""Find the modules that used upstream's `jit` before `install` came."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

from safetrain._whose import STACK


def too_late_for(originals: Iterable[Any]) -> list[str]:
    """The packages that hold one of `originals`, or a function that JAX's own `jit` has made."""
    taken, late = set(map(id, originals)), set()
    for name, module in list(sys.modules.items()):
        package, is_experimental = name.partition(".")[0], name.startswith("jax.experimental.")
        if package in sys.stdlib_module_names or (package in STACK and not is_experimental):
            continue
        values = _attributes(module)
        # A method, or a wrapper such as Equinox's, holds the jitted function one level down.
        inner = (each for value in values if not _is_module(value) for each in _attributes(value))
        homes = {_home(x) for x in (*values, *inner) if type(x).__name__ == "PjitFunction"}
        if is_experimental:
            late |= {name} & homes
        elif not taken.isdisjoint(map(id, values)) or any(map(_is_outside_the_stack, homes)):
            late.add(package)
    return sorted(late)


def _attributes(value: Any) -> list[Any]:
    """Without waking a lazy module or a proxy."""
    with contextlib.suppress(Exception):
        return list(object.__getattribute__(value, "__dict__").values())
    return []


def _is_module(value: Any) -> bool:
    return issubclass(type(value), type(sys))


def _home(jitted: Any) -> str:
    return str(getattr(jitted, "__module__", ""))


def _is_outside_the_stack(module: str) -> bool:
    """What the stack jits for itself has no user's function in it, so it never piles up."""
    return module.partition(".")[0] not in STACK
