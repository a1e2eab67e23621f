"""Read the arguments of an NNX call in bulk, and tell whether they still have one structure.

Flax visits each object of a graph in Python. A `Reader` does that once, and notes where it went.
Afterwards it takes all objects of one depth and kind together, in loops that run in C. It holds no
module, Variable or array, and no identity of one, so it cannot be out of date: every call reads
every attribute, item and piece of metadata again, of whichever model it is given.
"""

import collections
import itertools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from safetrain._compile.keys import compared_fields, is_plain
from safetrain._nnx.internals import value_and_metadata
from safetrain._types import Function, PyTree

Picker = Callable[[Sequence[Any]], Sequence[Any]]
Opener = Callable[[Sequence[Any], tuple], Iterable[object]]
"""Takes objects of one kind, and what was noted about them, to their children."""

# A container that holds itself would go on for ever.
_MOST_STEPS, _MOST_OBJECTS = 1000, 2_000_000
_LONG = 32
_one_level = jax.tree_util.default_registry.flatten_one_level
_joined = itertools.chain.from_iterable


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
        places: Of the objects to open. A dict comes once for each of its keys.
        noted: The keys of dicts, or the lengths of sequences.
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
        dicts: Each dict, with its length.
    """

    steps: tuple[_Opening, ...]
    leaves: tuple[int, ...]
    statics: tuple[int, ...]
    nodes: tuple[int, ...]
    repeats: tuple[tuple[int, int], ...]
    dicts: tuple[tuple[int, int], ...]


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
        self._steps = [(picker(step.places), *step) for step in plan.steps]
        self._repeats = [picker([pair[i] for pair in plan.repeats]) for i in (0, 1)]
        self._dicts = picker([place for place, _ in plan.dicts])
        self._num_items = sum(length for _, length in plan.dicts)

    def read(self, arguments: object) -> list[object] | None:
        """Every object in `arguments`, or None if they have another structure."""
        objects = [arguments]
        for pick, opener, _, noted, typed, kinds in self._steps:
            try:
                children = list(opener(pick(objects), noted))
            except (LookupError, AttributeError):
                return None
            others = children if len(kinds) == len(typed) else itertools.compress(children, typed)
            if list(map(type, others)) != kinds:
                return None
            objects += children
        nodes, (later, first) = self.nodes(objects), self._repeats
        is_same = (
            # No key was missing, so if the total is the same, no dict has a new key.
            sum(map(len, self._dicts(objects))) == self._num_items
            and len(set(map(id, nodes))) == len(nodes)
            and all(map(operator.is_, later(objects), first(objects)))
        )
        return objects if is_same else None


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
    statics, repeats, dicts, done = [], [], [], 0
    while done < len(objects):
        groups: dict[Opener, list[int]] = collections.defaultdict(list)
        for place, item in enumerate(objects[done:], done):
            if id(item) in tracers:
                leaves[tracers[id(item)]] = place
            elif id(item) in nodes:
                repeats.append((place, nodes[id(item)]))
            elif (opener := _opener(item)) is None:
                statics.append(place)
            else:
                groups[opener].append(place)
                if opener in (_variables, _modules):
                    nodes[id(item)] = place
        done = len(objects)
        for opener, places in groups.items():
            start, noted = len(objects), []
            if opener is _items:
                dicts += [(place, len(objects[place])) for place in places]
                noted = [key for place in places for key in objects[place]]
                places = [place for place in places for _ in objects[place]]
                for child, (place, key) in enumerate(zip(places, noted, strict=True), start):
                    if place in owners:
                        holders[child] = owners[place], key
            elif opener is _sequences:
                noted = [len(objects[place]) for place in places]
            elif opener is _variables:
                holders.update((start + 2 * i, (place, None)) for i, place in enumerate(places))
            elif opener is _modules:
                owners.update(enumerate(places, start))
            children = list(opener(picker(places)(objects), tuple(noted)))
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
        tuple(steps), in_order, tuple(statics), tuple(nodes.values()), tuple(repeats), tuple(dicts)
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


def _is_plain_data(container: list | dict) -> bool:
    return all(map(is_plain, container.values() if type(container) is dict else container))


def _one_child_each(child_of: Function) -> Opener:
    return lambda objects, _: map(child_of, objects)


def _variables(variables: Sequence[nnx.Variable], _: tuple) -> Iterable[object]:
    return _joined(map(value_and_metadata, variables))


def _items(dicts: Sequence[dict], keys: tuple[Hashable, ...]) -> Iterable[object]:
    return map(operator.getitem, dicts, keys)


def _sequences(sequences: Sequence[list | tuple], lengths: tuple[int, ...]) -> Iterable[object]:
    if tuple(map(len, sequences)) != lengths:
        raise IndexError
    return _joined(sequences)


def _pytrees(nodes: Sequence[PyTree], _: tuple) -> Iterable[object]:
    for node, (children, static) in zip(nodes, map(_one_level, nodes), strict=True):
        yield tuple(children)
        # A node that is its own static part must not be opened again.
        yield jax.tree.structure(node) if static is node else static


_modules = _one_child_each(vars)
_records = _one_child_each(compared_fields)
_BY_TYPE: dict[type, Opener] = {
    # Each module has such a state. This gives what `_pytrees` would, in a fraction of the time.
    nnx.pytreelib.PytreeState: _one_child_each(operator.attrgetter("initializing", "is_setup")),
    dict: _items,
    list: _sequences,
    tuple: _sequences,
    set: _one_child_each(frozenset),
    types.SimpleNamespace: _one_child_each(vars),
}
