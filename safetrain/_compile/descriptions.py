"""Describe a call and its program, so that a later one can be compared with it.

A description holds types, numbers and text, and never an array or an object of the user's.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.api_util import shaped_abstractify
from jax.extend import core as jex
from jax.extend.core import JaxprEqn

from safetrain._compile.keys import Identity, array_key, is_plain
from safetrain._compile.numbers import Slot, is_number
from safetrain._jax import jaxprs
from safetrain._jax.jaxprs import AnyJaxpr
from safetrain._jax.operands import takes_operands
from safetrain._jax.settings import compiler_settings
from safetrain._whose import is_users_file

# A static value can lead to a whole dataset, or back to itself.
_MOST_PARTS, _MOST_LEVELS, _LARGEST_TABLE = 5000, 16, 1024


class Fact(NamedTuple):
    """One thing about a call that may change: which kind of thing, and of which argument."""

    kind: Literal["settings", "tree", "type", "static", "field", "count"]
    name: str
    place: int = 0


class Static(NamedTuple):
    """A part of a static value. Plain data has a `text`, and any other object its type's name."""

    text: str
    identity: Hashable = None


Facts = dict[Fact, Any]


def facts_of(arguments: Mapping[str, Any], statics: Mapping[str, Any]) -> Facts:
    """The facts of a call, from its dynamic and its static arguments by name."""
    settings = ", ".join(f"{name}={value}" for name, value in sorted(compiler_settings()))
    facts: Facts = {Fact("settings", ""): settings or "as they began"}
    for name, tree in arguments.items():
        leaves, structure = jax.tree.flatten_with_path(tree)
        paths = [name + jax.tree_util.keystr(path) for path, _ in leaves]
        facts[Fact("tree", name)] = tuple(paths)
        for path, (_, leaf) in zip(paths, leaves, strict=True):
            with contextlib.suppress(TypeError, ValueError, OverflowError):  # It is no array.
                facts[Fact("type", path)] = shaped_abstractify(leaf)
            if type(leaf) is int:  # Such as the length that `lax.scan` is given.
                facts[Fact("count", path)] = _shown(leaf)
        fields = itertools.islice(_parts(structure, name), _MOST_PARTS)
        facts |= {Fact("field", name, place): part for place, (_, part) in enumerate(fields)}
    for name, value in statics.items():
        parts = list(itertools.islice(_parts(value, name), _MOST_PARTS))
        facts |= {Fact("static", path, place): part for place, (path, part) in enumerate(parts)}
        facts[Fact("static", name, -1)] = Static(f"{len(parts)} part{'s' * (len(parts) != 1)}")
    return facts


def _parts(value: Any, path: str, level: int = 0) -> Iterator[tuple[str, Static]]:
    """The path and the record of each part of a static value, or of a tree's static fields."""
    inner: Iterator[tuple[Any, str]]
    if isinstance(value, jax.tree_util.PyTreeDef):
        node = value.node_data()
        fields = [] if node is None or node[0] is dict or node[1] is None else [node[1]]
        inner = ((each, path) for each in (*fields, *value.children()))
    elif level >= _MOST_LEVELS or _is_short_and_plain(value):
        yield path, _shown(value)
        return
    elif isinstance(value, tuple | list):
        inner = ((item, f"{path}[{i}]") for i, item in enumerate(value))
    elif isinstance(value, Mapping):
        inner = ((item, f"{path}[{_shown(key).text}]") for key, item in value.items())
    elif dataclasses.is_dataclass(type(value)) and type(value).__eq__ is not object.__eq__:
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        inner = ((getattr(value, name, None), f"{path}.{name}") for name in names)
    else:
        yield path, _shown(value)
        return
    for item, item_path in inner:
        is_node = isinstance(item, jax.tree_util.PyTreeDef)  # These cannot lead back.
        yield from _parts(item, item_path, level + (not is_node))


def _is_short_and_plain(value: Any) -> bool:
    """Such as a number or a shape, which reads better whole."""
    is_shape = type(value) is tuple and 1 < len(value) <= 8 and all(type(x) is int for x in value)
    return is_shape or is_plain(value)


def _shown(value: Any) -> Static:
    """Only plain data is written out, since another object's `repr` may be huge."""
    name = type(value).__name__
    with contextlib.suppress(Exception):  # It has no hash, or cannot be weakly referenced.
        if _is_short_and_plain(value):
            return Static(repr(value)[:200])
        # A new object often has the address of the last, and so its hash.
        return Static(name, Identity(value) if type(value).__eq__ is object.__eq__ else hash(value))
    return Static(name, "unknown")


class Constant(NamedTuple):
    """A literal operand, and whether the program takes it from an argument."""

    text: str
    is_argument: bool


class Step(NamedTuple):
    """An equation, less its inner jaxprs, whose own steps follow it."""

    name: str
    params: tuple[tuple[str, str], ...]
    types: tuple[jax.core.AbstractValue, ...]
    constants: tuple[Constant, ...]

    def is_like(self, other: "Step") -> bool:
        """Whether the two differ at most in their constants."""
        return (self.name, self.params, self.types) == (other.name, other.params, other.types)


def steps_of(
    jaxpr: AnyJaxpr, pattern: Iterator[Any], called_by: JaxprEqn | None = None
) -> list[tuple[Step, JaxprEqn | None]]:
    """Each step, and the equation that tells its line. It meets numbers in `Fingerprint`'s order.

    Args:
        pattern: The program's, which says which numbers are arguments.
        called_by: Tells the line of all the steps. JAX reuses the trace of a function such as
            `jnp.sum`, whose equations so have the line of whichever call came first.
    """

    def step(name: str, params: Mapping[str, Any], operands: list[Any]) -> Step:
        constants = [
            Constant(_literal(atom), is_number(atom) and type(next(pattern, None)) is Slot)
            for atom in operands
            if type(atom) is jex.Literal
        ]
        texts = [(key, repr(value)) for key, value in sorted(params.items()) if _is_data(value)]
        return Step(name, tuple(texts), tuple(atom.aval for atom in operands), tuple(constants))

    body, steps = jaxprs.open_jaxpr(jaxpr)[0], []
    for eqn in body.eqns:
        name, inside = eqn.primitive.name, []
        if jaxprs.is_callback(eqn):
            next(pattern, None)
        for inner in jaxprs.inner_jaxprs(eqn.params):
            file = jaxprs.open_jaxpr(inner)[0].debug_info.func_filename or ""
            is_reused = eqn.primitive is jaxprs.JIT and not is_users_file(file)
            numbers = pattern if takes_operands(eqn) else iter(())
            inside += steps_of(inner, numbers, called_by or (eqn if is_reused else None))
        name = eqn.params["name"] if eqn.primitive is jaxprs.JIT else name
        steps += [(step(name, eqn.params, list(eqn.invars)), called_by or eqn), *inside]
    return [*steps, (step("return", {}, list(body.outvars)), called_by)]


def _is_data(value: Any) -> bool:
    return is_plain(value) or (isinstance(value, tuple) and all(map(_is_data, value)))


def _literal(atom: Any) -> str:
    if atom.aval.size > _LARGEST_TABLE or not isinstance(atom.aval.dtype, np.dtype):
        return "an array"
    value = np.asarray(jaxprs.on_host(atom.val))
    return f"an array with hash {hash(array_key(value)):#x}" if value.ndim else str(value)


def line_of(eqn: JaxprEqn | None) -> str | None:
    """The user's nearest line among those that made `eqn`, such as `model.py:40`."""
    traceback = None if eqn is None else eqn.source_info.traceback
    frames: list[Any] = [] if traceback is None else traceback.frames
    # JAX keeps no frame from outside a trace, so a loop that we trace by itself has none.
    bodies = [] if eqn is None or eqn.primitive is jaxprs.JIT else jaxprs.inner_jaxprs(eqn.params)
    infos = (jaxprs.open_jaxpr(body)[0].debug_info for body in bodies)
    places = [(frame.file_name, frame.line_num) for frame in frames]
    places += [(info.func_filename, info.func_lineno) for info in infos]
    return next((f"{file}:{line}" for file, line in places if file and is_users_file(file)), None)


@dataclasses.dataclass
class Description:
    """A call that had to be traced.

    Attributes:
        steps: Those of its program. None if it was not compiled, or is the first of its line.
        frees: How often the cache had been cleared, or had gone over its budget, by then.
        obstacle: What its program has that keeps the cache from sharing it.
    """

    facts: Facts
    steps: list[Step] | None = None
    frees: int = 0
    obstacle: str | None = None

    @property
    def nbytes(self) -> int:
        """A rough estimate."""
        return 256 * (len(self.facts) + len(self.steps or ()))

    def distance(self, other: "Description") -> int:
        """In how many steps two programs differ, counting no difference in numbers alone."""
        ours, theirs = self.steps or [], other.steps or []
        return max(len(ours), len(theirs)) - sum(map(Step.is_like, ours, theirs))
