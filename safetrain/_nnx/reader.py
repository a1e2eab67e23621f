"""Read the arguments of an NNX call in bulk, and tell whether they still have one structure.

Flax visits each object of a graph in Python. A `Reader` does that once, and notes where it went.
Afterwards it takes all objects of one depth and kind together, in loops that run in C. It holds no
module, Variable or array, and no identity of one, so it cannot be out of date: every call reads
every attribute, item and piece of metadata again, of whichever model it is given.
"""

import collections
import functools
import itertools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from safetrain._compile.keys import compared_fields, is_plain
from safetrain._nnx.internals import module_states, values_and_metadata
from safetrain._types import Function, PyTree

Picker = Callable[[Sequence[Any]], Sequence[Any]]
Children = Callable[[Sequence[Any]], list[object]]
"""Takes objects of one kind to their children."""
Opener = Callable[[tuple], Children]
"""Takes what was noted about some objects to the function that opens them."""

# A container that holds itself would go on for ever.
_MOST_STEPS, _MOST_OBJECTS = 1000, 2_000_000
_LONG = 32
_one_level = jax.tree_util.default_registry.flatten_one_level


class Unreadable(Exception):
    """The arguments hold something that a reader cannot follow."""


def picker(places: Sequence[int]) -> Picker:
    """Takes a sequence to its items at `places`."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class _Opening(NamedTuple):
    """Appends the children of some objects to the list of all objects.

    Attributes:
        places: Of the objects to open.
        noted: The keys of each dict, or the length of each sequence.
        typed: Which children must be of a known type: all but the leaves.
        kinds: Those types.
    """

    opener: Opener
    places: tuple[int, ...]
    noted: tuple[Hashable, ...]
    typed: tuple[bool, ...]
    kinds: list[type]


class ReadingPlan(NamedTuple):
    """How `Reader.read` builds its list of objects, and where things are in that list.

    A place is an index into the list.

    Attributes:
        leaves: What JAX takes as arguments, in its order.
        statics: All else that has no children.
        nodes: Each module and Variable, once.
        repeats: Each further place of a module or Variable, with its first place.
    """

    steps: tuple[_Opening, ...]
    leaves: tuple[int, ...]
    statics: tuple[int, ...]
    nodes: tuple[int, ...]
    repeats: tuple[tuple[int, int], ...]


class Reader:
    """Reads arguments of one structure. Their static values are the caller's to compare.

    Attributes:
        holders: By the place of a Variable's value, the Variable's place and None. By the place of
            a module's attribute, the module's place and the attribute's name.
        leaves, statics, nodes: Pick the objects at those places of `plan` from what `read` returns.
    """

    def __init__(self, plan: ReadingPlan, holders: dict[int, tuple[int, str | None]]) -> None:
        self.plan, self.holders = plan, holders
        self.leaves, self.statics = picker(plan.leaves), picker(plan.statics)
        self.nodes = picker(plan.nodes)
        self._steps = [
            (picker(step.places), step.opener(step.noted), _typed_ones(step.typed), step.kinds)
            for step in plan.steps
        ]
        self._repeats = [picker([pair[i] for pair in plan.repeats]) for i in (0, 1)]

    def read(self, arguments: object) -> list[object] | None:
        """Every object in `arguments`, or None if they have another structure."""
        objects = [arguments]
        try:
            for pick, children_of, typed_ones, kinds in self._steps:
                children = children_of(pick(objects))
                if [*map(type, typed_ones(children) if typed_ones else children)] != kinds:
                    return None
                objects += children
        except (LookupError, AttributeError):
            return None
        nodes, (later, first) = self.nodes(objects), self._repeats
        is_shared_alike = all(map(operator.is_, later(objects), first(objects)))
        return objects if is_shared_alike and len({*map(id, nodes)}) == len(nodes) else None


def _typed_ones(typed: tuple[bool, ...]) -> Picker | None:
    """Takes children to those that must be of a known type. None if all must."""
    return None if all(typed) else picker([i for i, is_typed in enumerate(typed) if is_typed])


def survey(arguments: object, tracers: Mapping[int, int]) -> tuple[Reader, Sequence[object]]:
    """A reader for arguments like these, which are being traced, and their static values.

    Args:
        tracers: The position of each leaf among JAX's arguments, by its id.

    Raises:
        Unreadable: Some of the leaves cannot be found, or the arguments are too large.
    """
    objects: list[Any] = [arguments]
    steps: list[_Opening] = []
    leaves: dict[int, int] = {}
    nodes: dict[int, int] = {}
    holders: dict[int, tuple[int, str | None]] = {}
    owners: dict[int, int] = {}  # The place of each module, by that of its dict.
    metadata: set[int] = set()
    statics, repeats, done = [], [], 0
    while done < len(objects):
        groups: dict[Opener, list[int]] = collections.defaultdict(list)
        for place, item in enumerate(objects[done:], done):
            if id(item) in tracers:
                leaves[tracers[id(item)]] = place
            elif id(item) in nodes:
                repeats.append((place, nodes[id(item)]))
            elif (opener := _opener(item)) is None or (place in metadata and _has_flags_only(item)):
                statics.append(place)
            else:
                groups[opener].append(place)
                if opener in (_variables, _modules):
                    nodes[id(item)] = place
        done = len(objects)
        for opener, places in groups.items():
            start, noted = len(objects), list[Any]()
            if opener is _items:
                noted = [tuple(objects[place]) for place in places]
                items = ((place, key) for place in places for key in objects[place])
                for child, (place, key) in enumerate(items, start):
                    if place in owners:
                        holders[child] = owners[place], key
            elif opener is _sequences:
                noted = [len(objects[place]) for place in places]
            elif opener is _variables:
                holders.update((start + i, (place, None)) for i, place in enumerate(places))
                metadata.update(range(start + len(places), start + 2 * len(places)))
            elif opener is _modules:
                owners.update(enumerate(places, start))
            children = opener(tuple(noted))(picker(places)(objects))
            typed = tuple(id(child) not in tracers for child in children)
            kinds = list(map(type, itertools.compress(children, typed)))
            steps.append(_Opening(opener, tuple(places), tuple(noted), typed, kinds))
            objects += children
        if len(steps) > _MOST_STEPS or len(objects) > _MOST_OBJECTS:
            raise Unreadable
    if len(leaves) != len(tracers):
        raise Unreadable
    in_order = tuple(leaves[i] for i in range(len(leaves)))
    plan = ReadingPlan(
        tuple(steps), in_order, tuple(statics), tuple(nodes.values()), tuple(repeats)
    )
    reader = Reader(plan, holders)
    return reader, reader.statics([x.copy() if type(x) in (list, dict) else x for x in objects])


def _opener(item: Any) -> Opener | None:
    """None for a static value, which is compared with `==`, as upstream compares it.

    Static lists, dicts, sets and records are opened too. Upstream compares such an object with
    itself, and so misses a change to it.
    """
    kind = type(item)
    if is_plain(item) or (kind is tuple and all(type(x) in (bool, int, str) for x in item)):
        return None
    if kind in (list, dict) and len(item) > _LONG and _is_plain_data(item):
        return None  # Such as a vocabulary. It is quicker to compare with a copy.
    if issubclass(kind, nnx.Variable):
        return _variables
    if issubclass(kind, nnx.Pytree):
        return _modules
    if kind in _BY_TYPE:
        return _BY_TYPE[kind]
    if (node := _one_level(item)) is not None:
        return None if node[1] is item and kind.__module__.startswith("flax.") else _pytrees
    is_record = compared_fields(item) is not None and not kind.__module__.startswith("flax.")
    return _records if is_record else None


def _has_flags_only(metadata: dict[str, object]) -> bool:
    """Such metadata is compared whole, with a copy. With numbers, `==` would take 1.0 for 1."""
    return all(type(x) in (bool, str, types.NoneType) for x in metadata.values())


def _is_plain_data(container: list | dict) -> bool:
    return all(map(is_plain, container.values() if type(container) is dict else container))


def _one_child_each(child_of: Function) -> Opener:
    return lambda _: lambda objects: [*map(child_of, objects)]


def _variables(_: tuple) -> Children:
    return values_and_metadata


def _items(keys: tuple[tuple[Hashable, ...], ...]) -> Children:
    getters = [operator.itemgetter(*each) if len(each) > 1 else _few_items(each) for each in keys]
    total = sum(map(len, keys))

    def children(dicts: Sequence[dict]) -> list[object]:
        if sum(map(len, dicts)) != total:  # Otherwise, if no key is missing, none is new.
            raise KeyError
        return _joined(map(operator.call, getters, dicts))

    return children


def _few_items(keys: tuple[Hashable, ...]) -> Callable[[dict], Sequence[object]]:
    return lambda items: [items[key] for key in keys]


def _sequences(lengths: tuple[int, ...]) -> Children:
    def children(sequences: Sequence[list | tuple]) -> list[object]:
        if tuple(map(len, sequences)) != lengths:
            raise IndexError
        return _joined(sequences)

    return children


def _pytrees(_: tuple) -> Children:
    def parts(node: PyTree) -> tuple[object, object]:
        children, static = _one_level(node)
        # A node that is its own static part must not be opened again.
        return tuple(children), jax.tree.structure(node) if static is node else static

    return lambda nodes: _joined(map(parts, nodes))


def _joined(sequences: Iterable[Sequence[object]]) -> list[object]:
    return functools.reduce(operator.iadd, sequences, [])


_modules = _one_child_each(vars)
_records = _one_child_each(compared_fields)
_BY_TYPE: dict[type, Opener] = {
    # These two give what `_pytrees` would, in a fraction of the time.
    nnx.pytreelib.PytreeState: lambda _: module_states,
    nnx.State: _one_child_each(operator.attrgetter("raw_mapping")),
    dict: _items,
    list: _sequences,
    tuple: _sequences,
    set: _one_child_each(frozenset),
    types.SimpleNamespace: _one_child_each(vars),
}
