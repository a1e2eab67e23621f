"""Repeat what upstream's `jit` did with a program's outputs, without walking the graph.

Nothing here decides what a call means. A shortcut is learnt by watching one call that went through
Flax's own code, and only if that call did no more than store some outputs and return others.
"""

import collections
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from safetrain._compile.call import Miss, is_builtin
from safetrain._compile.specialization import Specialization
from safetrain._compile.weak_trees import StaticObjects, WeakTrees
from safetrain._models.form import is_nnx
from safetrain._nnx.internals import is_plainly_set, set_value
from safetrain._nnx.reader import Picker, Reader, picker
from safetrain._support import are_identical
from safetrain._types import PyTree


class ObservedCall(NamedTuple):
    """A call that went through Flax's own `nnx.jit`.

    Attributes:
        before, after: What the reader found in its arguments.
        inputs, outputs: The leaves that its program took and gave.
    """

    before: list[object]
    after: list[Any]
    inputs: list[object]
    outputs: list[object]
    result: PyTree


class NoShortcut(Exception):
    """The call did more than a shortcut can."""


class Shortcut:
    """A call of one specialization, on what a `Reader` found.

    Attributes:
        kinds: The types of the leaves. Flax may take a leaf of another type for a static value.

    Raises:
        NoShortcut: `call` cannot be repeated in this way.
    """

    def __init__(
        self,
        reader: Reader,
        specialization: Specialization,
        call: ObservedCall,
        objects: StaticObjects,
    ) -> None:
        leaves = reader.leaves(call.before)
        _require(are_identical(leaves, call.inputs))
        _require(are_identical(reader.nodes(call.before), reader.nodes(call.after)))
        self.kinds = tuple(map(type, leaves))
        self._specialization = weakref.ref(specialization)  # So that `clear_cache` ends it.
        outputs = {id(output): i for i, output in enumerate(call.outputs)}

        # An output is stored as a module's attribute, as a Variable's value, or as part of a
        # container that is a Variable's value.
        variables, values, stored = [], [], set()
        self._attributes: list[tuple[int, str, int]] = []
        self._containers: list[tuple[int, PyTreeDef, Picker]] = []
        for place, (holder, name) in reader.holders.items():
            value = call.after[place]
            if value is call.before[place]:
                continue
            if name is not None:
                if id(value) in outputs:
                    self._attributes.append((holder, name, outputs[id(value)]))
                    stored.add(id(value))
                continue
            parts, tree = jax.tree.flatten(value)
            _require(is_plainly_set(call.after[holder]) and is_builtin(tree))
            _require(all(id(part) in outputs for part in parts))
            stored.update(map(id, parts))
            if id(value) in outputs:
                variables.append(holder)
                values.append(outputs[id(value)])
            else:
                self._containers.append((holder, tree, picker([outputs[id(x)] for x in parts])))
        self._variables, self._values = picker(variables), picker(values)
        pairs = zip(leaves, reader.leaves(call.after), strict=True)
        _require(all(new is old or id(new) in stored for old, new in pairs))

        # The result is made of outputs, and of the caller's own modules and Variables.
        nodes = {id(call.before[place]): place for place in reader.plan.nodes}
        parts, tree = _flatten_result(call.result, nodes)
        _require(all(id(part) in outputs or id(part) in nodes for part in parts))
        returned = [nodes[id(part)] for part in parts if id(part) in nodes]
        sources = outputs | {
            id(call.before[place]): i for i, place in enumerate(returned, len(call.outputs))
        }
        self._returned, self._parts = picker(returned), picker([sources[id(x)] for x in parts])
        self._tree = WeakTrees(tree, objects)

    def __call__(self, objects: list[Any], leaves: Sequence[object]) -> PyTree:
        """Raises `Miss` if the call has to go through Flax's own code."""
        specialization, tree = self._specialization(), self._tree.get()
        if specialization is None:
            raise Miss
        try:
            outputs = specialization.leaves_to_leaves(leaves)
        except (TypeError, ValueError, OverflowError, FloatingPointError):
            if not specialization.may_retry(list(leaves)):
                raise
            raise Miss from None  # The dispatcher's error has the user's names in it.
        except RuntimeError as error:
            if not specialization.trips_transfer_guard(error):
                raise
            raise Miss from None
        # A `deque` of no length runs the `map` in C.
        collections.deque(map(set_value, self._variables(objects), self._values(outputs)), 0)
        for module, name, output in self._attributes:
            vars(objects[module])[name] = outputs[output]
        for variable, container, pick in self._containers:
            set_value(objects[variable], container.unflatten(pick(outputs)))
        return tree.unflatten(self._parts([*outputs, *self._returned(objects)]))


def _flatten_result(result: PyTree, nodes: dict[int, int]) -> tuple[list[object], PyTreeDef]:
    """A new module or Variable that occurs twice is a leaf, since no pytree can share it."""
    seen = set()

    def is_leaf(node: object) -> bool:
        if not is_nnx(node):
            return False
        is_known = id(node) in nodes or id(node) in seen
        seen.add(id(node))
        return is_known

    return jax.tree.flatten(result, is_leaf)


def _require(condition: bool) -> None:
    if not condition:
        raise NoShortcut
