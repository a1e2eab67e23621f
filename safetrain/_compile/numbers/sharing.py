"""Decide what a trace's program takes as arguments, by following each number to all of its uses."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.typing import ArrayLike

from safetrain._compile.keys import array_key
from safetrain._compile.numbers.alignment import align
from safetrain._compile.numbers.literals import Number, Pattern, Slot, without_slots
from safetrain._compile.numbers.rule import UNKNOWN, NumberSet, ValueInfo, is_special, judge, union
from safetrain._jax import jaxprs, operands
from safetrain._jax.edits import Edit, Edits
from safetrain._jax.jaxprs import AnyJaxpr, Atom

Constants = Mapping[int, Any]
"""The captured arrays that `jax.jit` would write into its program, by their place among inputs."""

_Inner: TypeAlias = list[tuple[AnyJaxpr, tuple[NumberSet, ...]]]
"""The jaxprs inside an equation, each with a one-member `NumberSet` for each of its numbers."""
_Followed: TypeAlias = tuple[list[ValueInfo], tuple[Edits, ...]]
"""The results of a call, a branch or a loop, and the edits to each of its jaxprs."""

_RUNS_OF_A_WHILE_LOOP = 100  # A guess, by which to price a slower use.


class Sharing(NamedTuple):
    """How a program differs from the trace that it is made from.

    Attributes:
        pattern: For each number of the trace, its `Slot` if it is an argument, or else its value.
        edits: The changes to equations that use those arguments, or use captured arrays.
        embedded: The captured arrays that it holds as constants: their places, and their keys.
    """

    pattern: Pattern = ()
    edits: Edits = ()
    embedded: tuple[tuple[int, Hashable], ...] = ()


AS_TRACED = Sharing()


def decide(
    jaxpr: Jaxpr,
    numbers: Sequence[Number],
    offered: Pattern,
    constants: Constants,
    largest_slower_use: float,
) -> tuple[Sharing, int]:
    """Share the slots of `offered`, and the `constants`, that the rule allows.

    Args:
        largest_slower_use: How many elements a use that is slower with an argument may compute.

    Returns:
        That sharing, and how many elements its slower uses compute in each call.
    """
    # A number that stays a literal changes what the others meet, so repeat until none is refused.
    pattern, passed = offered, dict(constants)
    while True:
        sources = [*dict.fromkeys(entry for entry in pattern if type(entry) is Slot), *passed]
        uses = _Uses(sources, largest_slower_use)
        inputs = [
            _constant(passed[i], var, uses.bits[i]) if i in passed else UNKNOWN
            for i, var in enumerate(jaxpr.invars)
        ]
        bits = [uses.bits.get(entry, 0) for entry in pattern]
        edits = uses.follow(jaxpr, bits, inputs, 1)[1] if sources else ()
        if not (kept := {source for source, bit in uses.bits.items() if bit & uses.literal}):
            embedded = tuple((i, array_key(x)) for i, x in constants.items() if i not in passed)
            return Sharing(pattern, edits, embedded), uses.slower_elements
        pattern = without_slots(pattern, numbers, kept)
        passed = {i: array for i, array in passed.items() if i not in kept}


class _Uses:
    """Applies the rule to each equation of a jaxpr and of all that it calls.

    Attributes:
        bits: The bit that stands for each slot, and for each place of a captured array.
        literal: The numbers that must stay literals, by the verdicts so far.
    """

    def __init__(self, sources: Sequence[Hashable], largest_slower_use: float) -> None:
        self._largest_slower_use = largest_slower_use
        self._unused_bits = (1 << i for i in itertools.count())
        self.bits = {source: next(self._unused_bits) for source in sources}
        self.literal = self.slower_elements = 0

    def follow(
        self, jaxpr: AnyJaxpr, bits: Sequence[NumberSet], inputs: Sequence[ValueInfo], runs: int
    ) -> tuple[list[ValueInfo], Edits]:
        """The results of a jaxpr that runs `runs` times in each call, and its edits.

        Args:
            bits: For each of the jaxpr's numbers, its bit if it is on offer as an argument, or 0.
        """
        values = dict(zip(jaxprs.open_jaxpr(jaxpr)[0].invars, inputs, strict=True))
        edits: list[tuple[int, Edit | tuple[Edits, ...]]] = []

        def read(atom: Atom, bit: NumberSet | None) -> ValueInfo:
            if isinstance(atom, Literal):
                return _constant(atom.val, atom, bit or 0)
            return values.get(atom, UNKNOWN)

        control_flow = {"cond": self._branches, "scan": self._loop, "while": self._loop}
        equations, outputs = align(jaxpr, bits)
        for index, (eqn, _, inner, atoms) in enumerate(equations):
            given = [read(*pair) for pair in atoms]
            enter = self._call if operands.is_call(eqn) else control_flow.get(eqn.primitive.name)
            if inner and enter:
                results, inner_edits = enter(eqn, inner, given, runs)
                edits += [(index, inner_edits)] if any(inner_edits) else []
            else:
                result, literal, slower, edit = judge(eqn, given)
                results = [result] * len(eqn.outvars)
                self.literal |= literal
                if slower:
                    self.slower_elements += (elements := runs * _size(eqn))
                    self.literal |= slower if elements > self._largest_slower_use else 0
                edits += [] if edit is None else [(index, edit)]
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(*pair) for pair in outputs], tuple(edits)

    def _call(self, eqn: JaxprEqn, inner: _Inner, given: list[ValueInfo], runs: int) -> _Followed:
        passed = zip(given, operands.barriers(eqn), strict=True)
        inputs = [self._hidden(x) if is_hidden else x for x, is_hidden in passed]
        results, edits = self.follow(*inner[0], inputs, runs)
        return results, (edits,)

    def _branches(self, _: JaxprEqn, inner: _Inner, given: list[ValueInfo], runs: int) -> _Followed:
        index, *inputs = given
        self.literal |= index.numbers
        outputs, edits = zip(*[self.follow(*branch, inputs, runs) for branch in inner], strict=True)
        if index.scalar is not None:
            return outputs[min(max(int(index.scalar), 0), len(inner) - 1)], edits
        return [self._hidden(*each) for each in zip(*outputs, strict=True)], edits

    def _loop(self, eqn: JaxprEqn, inner: _Inner, given: list[ValueInfo], runs: int) -> _Followed:
        runs *= eqn.params.get("length", _RUNS_OF_A_WHILE_LOOP)
        cond_consts, consts, starts, stacked = operands.of_loop(eqn, given)
        body = jaxprs.open_jaxpr(inner[0][0])[0]
        passed_on = zip(body.invars[len(consts) :], body.outvars[: len(starts)], strict=False)
        # A carry that changes gets a bit of its own, which stands for what is later put into it.
        carry_bits = [0 if old is new else next(self._unused_bits) for old, new in passed_on]
        carry = [
            ValueInfo(inexact=self._hidden(start).inexact | bit) if bit else start
            for start, bit in zip(starts, carry_bits, strict=True)
        ]
        rows = [x if x.scalar is not None else self._hidden(x) for x in stacked]
        outputs, edits = self.follow(*inner[0], [*consts, *carry, *rows], runs)
        all_edits: tuple[Edits, ...] = (edits,)
        if eqn.primitive.name == "while":
            all_edits += (self.follow(*inner[1], [*cond_consts, *carry], runs)[1],)
        results = list(map(self._hidden, outputs))
        feeds = {bit: results[i].inexact for i, bit in enumerate(carry_bits) if bit}
        self.literal = _with_feeds(self.literal, feeds)
        results = [ValueInfo(inexact=_with_feeds(x.inexact, feeds)) for x in results]
        kept = [None if bit else start for start, bit in zip(starts, carry_bits, strict=True)]
        return [same or new for same, new in itertools.zip_longest(kept, results)], all_edits

    def _hidden(self, *values: ValueInfo) -> ValueInfo:
        """What is still known of a value that is one of `values`, if XLA may lose sight of it."""
        self.literal |= union(x.numbers for x in values if is_special(x))
        inexact = union(x.numbers | x.inexact for x in values)
        return ValueInfo(inexact=inexact, in_grid=union(x.in_grid for x in values))


def _with_feeds(bits: NumberSet, feeds: dict[NumberSet, NumberSet]) -> NumberSet:
    """`bits`, and all that flows into the carries among them in any number of iterations."""
    carries, seen = union(feeds), 0
    while pending := bits & carries & ~seen:
        seen |= (bit := pending & -pending)
        bits |= feeds[bit]
    return bits


def _constant(value: ArrayLike, atom: Atom, numbers: NumberSet) -> ValueInfo:
    aval = jaxprs.array_type(atom)
    if not isinstance(aval.dtype, np.dtype) or aval.dtype.itemsize == 0:
        return ValueInfo(True, None, numbers)
    with np.errstate(all="ignore"):
        elements = np.asarray(jaxprs.on_host(value)).astype(aval.dtype)
    if aval.shape:
        return ValueInfo(True, None, numbers, table=elements)
    return ValueInfo(True, elements, numbers)


def _size(eqn: JaxprEqn) -> int:
    """How many elements `eqn` computes."""
    computed: Atom = eqn.outvars[0]
    if eqn.primitive.name == "dynamic_update_slice":
        computed = eqn.invars[1]
    elif eqn.primitive.name.startswith("scatter"):
        computed = eqn.invars[2]
    return math.prod(getattr(computed.aval, "shape", ()))
