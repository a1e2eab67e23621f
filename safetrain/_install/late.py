"""Find the modules that used upstream's `jit` before `install` came."""

import sys
from collections.abc import Iterable
from types import ModuleType

from safetrain._whose import STACK


def too_late_for(originals: Iterable[object]) -> list[str]:
    """The packages that hold one of `originals`, or a function that JAX's own `jit` has made."""
    taken, late = set(map(id, originals)), set()
    for name, module in list(sys.modules.items()):
        package, is_experimental = name.partition(".")[0], name.startswith("jax.experimental.")
        if package in sys.stdlib_module_names or (package in STACK and not is_experimental):
            continue
        values = _attributes(module)
        # A method, or a wrapper such as Equinox's, holds the jitted function one level down.
        holders = (value for value in values if not issubclass(type(value), ModuleType))
        inner = (each for holder in holders for each in _attributes(holder))
        jitted = (x for x in (*values, *inner) if type(x).__name__ == "PjitFunction")
        homes = {str(getattr(each, "__module__", "")) for each in jitted}
        # What JAX, Flax and Optax jit for themselves has no user's function in it, and can stay.
        has_users_jit = any(home.partition(".")[0] not in STACK for home in homes)
        if is_experimental:
            late |= {name} & homes
        elif not taken.isdisjoint(map(id, values)) or has_users_jit:
            late.add(package)
    return sorted(late)


def _attributes(value: object) -> list[object]:
    """The values of its attributes, read without waking a lazy module or a proxy."""
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except Exception:
        return []
