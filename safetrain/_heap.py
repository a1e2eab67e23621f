"""Walk over Python objects, along the references that they hold."""

import collections
import gc
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any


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


def tracked_objects(kinds: set[type], generations: Iterable[int]) -> list[Any]:
    """The objects of those exact types in those generations of the garbage collector.

    The collector also lists a tuple that another thread is still filling, which fails there with a
    `SystemError` if we refer to it. So one call lists, filters and lets go, without leaving C.
    That rules out `hash`, which a metaclass may define, and `id`, which runs any audit hooks.
    """
    is_wanted, found = set(map(object.__hash__, kinds)).__contains__, list[Any]()
    for generation in generations:
        listed = list[object]()
        addresses = map(object.__hash__, map(type, listed))
        steps = itertools.chain(
            map(listed.extend, map(gc.get_objects, [generation])),
            map(found.extend, [itertools.compress(listed, map(is_wanted, addresses))]),
            map(list.clear, [listed]),
        )
        collections.deque(steps, maxlen=0)
    return found


def owned_by(value: object) -> Iterable[object]:
    """What `value` refers to, except through a module or a class, which lead everywhere."""
    if isinstance(value, types.FunctionType):
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    return () if isinstance(value, type | types.ModuleType) else gc.get_referents(value)
