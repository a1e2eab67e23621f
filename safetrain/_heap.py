"""Walk over Python objects, along the references that they hold."""

import gc
import types
from collections.abc import Callable, Iterable, Iterator


def walk(
    roots: Iterable[object],
    children: Callable[[object], Iterable[object]],
    holders: dict[int, object] | None = None,
) -> Iterator[object]:
    """`roots` and all that `children` leads to, each object once, and the nearest first.

    Args:
        holders: Is filled with the object through which each was found, by its id; None for a
            root. An object whose id it has from the start is left out.
    """
    holders = {} if holders is None else holders
    found: list[object] = []  # Also keeps them alive, so that no id is used again.

    def add(objects: Iterable[object], holder: object) -> Iterator[object]:
        for each in objects:
            if id(each) not in holders:
                holders[id(each)] = holder
                found.append(each)
                yield each

    yield from add(roots, None)
    for holder in found:
        yield from add(children(holder), holder)


def owned_by(value: object) -> Iterable[object]:
    """What `value` refers to, except through a module or a class, which lead everywhere."""
    if isinstance(value, types.FunctionType):
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    return () if isinstance(value, type | types.ModuleType) else gc.get_referents(value)
