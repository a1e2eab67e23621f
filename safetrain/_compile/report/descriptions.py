"""Describe a call and its program, so that a later call can be compared with it.

A description holds types, numbers and text, and never an array or an object of the user's.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.api_util import shaped_abstractify
from jax.extend import core as jex
from jax.extend.core import JaxprEqn

from safetrain._compile.keys import Identity, array_key, is_plain
from safetrain._compile.numbers.alignment import align
from safetrain._compile.numbers.literals import Number, Slot
from safetrain._jax import jaxprs
from safetrain._jax.jaxprs import AnyJaxpr, Atom, EqnParams
from safetrain._jax.settings import compiler_settings
from safetrain._types import PyTree
from safetrain._whose import is_users_file

# A static value can lead to a whole dataset, or back to itself.
_MOST_PARTS, _MOST_LEVELS, _LARGEST_TABLE = 5000, 16, 1024


class Fact(NamedTuple):
    """One thing about a call that may change: which kind of thing, and of which argument."""

    kind: Literal["settings", "tree", "type", "static", "field", "count"]
    name: str
    place: int = 0


class StaticPart(NamedTuple):
    """A part of a static value.

    Attributes:
        text: Plain data written out, or the name of any other object's type.
        identity: Tells such an object from another. It is None for plain data.
    """

    text: str
    identity: Hashable = None


Facts = dict[Fact, Any]
"""A call's settings as text, each tree as its paths, each type, and the rest as `StaticPart`s."""


def facts_of(arguments: Mapping[str, PyTree], statics: Mapping[str, object]) -> Facts:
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
        facts[Fact("static", name, -1)] = StaticPart(f"{len(parts)} part{'s' * (len(parts) != 1)}")
    return facts


def _parts(value: Any, path: str, level: int = 0) -> Iterator[tuple[str, StaticPart]]:
    """The path and the record of each part of a static value, or of a tree's static fields."""
    inner: Iterator[tuple[object, str]]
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
        is_node = isinstance(item, jax.tree_util.PyTreeDef)  # A tree's structure has no cycle.
        yield from _parts(item, item_path, level + (not is_node))


def _is_short_and_plain(value: object) -> bool:
    """Whether `value` reads better whole than in parts, as a number or a shape does."""
    is_shape = type(value) is tuple and 1 < len(value) <= 8 and all(type(x) is int for x in value)
    return is_shape or is_plain(value)


def _shown(value: object) -> StaticPart:
    """Only plain data is written out, since another object's `repr` may be huge."""
    name = type(value).__name__
    with contextlib.suppress(Exception):  # It has no hash, or cannot be weakly referenced.
        if _is_short_and_plain(value):
            return StaticPart(repr(value)[:200])
        # A new object often has the address of a dead object, and so the same default hash.
        return StaticPart(
            name, Identity(value) if type(value).__eq__ is object.__eq__ else hash(value)
        )
    return StaticPart(name, "unknown")


class LiteralOperand(NamedTuple):
    """A literal operand, and whether the program takes it from an argument."""

    text: str
    is_argument: bool


class ProgramStep(NamedTuple):
    """An equation, less its inner jaxprs, whose own steps follow it."""

    name: str
    params: tuple[tuple[str, str], ...]
    types: tuple[jax.core.AbstractValue, ...]
    constants: tuple[LiteralOperand, ...]

    def is_like(self, other: "ProgramStep") -> bool:
        """Whether two steps differ at most in their constants."""
        return (self.name, self.params, self.types) == (other.name, other.params, other.types)


def steps_of(
    jaxpr: AnyJaxpr, pattern: Iterable[Number | Slot], called_by: JaxprEqn | None = None
) -> list[tuple[ProgramStep, JaxprEqn | None]]:
    """Each step of `jaxpr`, and the equation that tells the step's line.

    Args:
        pattern: The program's pattern, which says which numbers are arguments. It may be empty.
        called_by: Tells the line of all the steps. JAX reuses the trace of a function such as
            `jnp.sum`, whose equations so have the line of whichever call came first.
    """
    equations, results = align(jaxpr, tuple(pattern))
    steps: list[tuple[ProgramStep, JaxprEqn | None]] = []
    for eqn, _, inner, operands in equations:
        is_jit = eqn.primitive is jaxprs.JIT
        name = eqn.params["name"] if is_jit else eqn.primitive.name
        steps.append((_step(name, eqn.params, operands), called_by or eqn))
        for body, part in inner:
            file = jaxprs.open_jaxpr(body)[0].debug_info.func_filename or ""
            is_reused = is_jit and not is_users_file(file)
            steps += steps_of(body, part, called_by or (eqn if is_reused else None))
    return [*steps, (_step("return", {}, results), called_by)]


def _step(name: str, params: EqnParams, operands: Sequence[tuple[Atom, object]]) -> ProgramStep:
    constants = [
        LiteralOperand(_literal(atom), type(entry) is Slot)
        for atom, entry in operands
        if type(atom) is jex.Literal
    ]
    texts = [(key, repr(value)) for key, value in sorted(params.items()) if _is_data(value)]
    types = [atom.aval for atom, _ in operands]
    return ProgramStep(name, tuple(texts), tuple(types), tuple(constants))


def _is_data(value: object) -> bool:
    return is_plain(value) or (isinstance(value, tuple) and all(map(_is_data, value)))


def _literal(atom: jex.Literal) -> str:
    aval = jaxprs.array_type(atom)
    if aval.size > _LARGEST_TABLE or not isinstance(aval.dtype, np.dtype):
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
        steps: Its program's steps. None if it compiled nothing, or was its line's first compile.
        generation: How often the cache had been cleared, or had gone over its budget, by then.
        obstacle: What its program has that keeps the cache from sharing it.
    """

    facts: Facts
    steps: list[ProgramStep] | None = None
    generation: int = 0
    obstacle: str | None = None

    @property
    def nbytes(self) -> int:
        """A rough estimate of the memory that this takes."""
        return 256 * (len(self.facts) + len(self.steps or ()))

    def distance(self, other: "Description") -> int:
        """In how many steps two programs differ, counting no difference in numbers alone."""
        ours, theirs = self.steps or [], other.steps or []
        return max(len(ours), len(theirs)) - sum(map(ProgramStep.is_like, ours, theirs))
