"""Decide what a trace's program takes as arguments, by following each number to all of its uses."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from safetrain._compile.fingerprint import inner_fingerprint
from safetrain._compile.keys import array_key
from safetrain._compile.numbers import Number, Pattern, Slot, is_number, without_slots
from safetrain._compile.rule import UNKNOWN, Value, is_special, judge, union
from safetrain._jax import jaxprs, operands
from safetrain._jax.edits import Edit, Edits
from safetrain._jax.jaxprs import AnyJaxpr

Constants = Mapping[int, Any]
"""The captured arrays that `jax.jit` would write into its program, by their place among inputs."""

_RUNS_OF_A_WHILE_LOOP = 100


class Sharing(NamedTuple):
    """How a program differs from the trace that it is made from.

    Attributes:
        pattern: The literals that it takes from arguments.
        edits: To the equations that use those, or use captured arrays.
        embedded: The captured arrays that it holds as constants: their places, and their keys.
    """

    pattern: Pattern = ()
    edits: Edits = ()
    embedded: tuple[tuple[int, Hashable], ...] = ()


AS_TRACED = Sharing()


def decide(
    jaxpr: Jaxpr, numbers: Sequence[Number], offered: Pattern, constants: Constants, slower: bool
) -> tuple[Sharing, int]:
    """Share the slots of `offered`, and the `constants`, that the rule allows.

    Args:
        slower: Allow the uses that are slower with an argument.

    Returns:
        That sharing, and how many elements its slower uses compute in each call.
    """
    pattern, free = offered, dict(constants)
    while True:
        sources = [*dict.fromkeys(entry for entry in pattern if type(entry) is Slot), *free]
        walk = _Walk({source: 1 << i for i, source in enumerate(sources)})
        inputs = [
            _constant(free[i], var.aval, walk.bits[i]) if i in free else UNKNOWN
            for i, var in enumerate(jaxpr.invars)
        ]
        edits = walk.through(jaxpr, inputs, iter(pattern), 1)[1] if sources else ()
        refused = walk.literal | (0 if slower else walk.slower)
        if not (kept := {source for source, bit in walk.bits.items() if bit & refused}):
            embedded = tuple((i, array_key(x)) for i, x in constants.items() if i not in free)
            return Sharing(pattern, edits, embedded), walk.slower_elements
        pattern = without_slots(pattern, numbers, kept)
        free = {i: array for i, array in free.items() if i not in kept}


class _Walk:
    """One pass over a jaxpr and all that it calls. It meets numbers in `Fingerprint`'s order.

    Attributes:
        bits: The bit that stands for each slot, and for each place of a captured array.
        literal, slower: The union of what the rule has said.
    """

    def __init__(self, bits: dict[Any, int]) -> None:
        self.bits, self._used_bits = bits, len(bits)
        self.literal = self.slower = self.slower_elements = 0

    def through(
        self, jaxpr: AnyJaxpr, inputs: Sequence[Value], pattern: Iterator[Any], runs: int
    ) -> tuple[list[Value], Edits]:
        """The results of a jaxpr that runs `runs` times in each call, and its edits."""
        body = jaxprs.open_jaxpr(jaxpr)[0]
        values = dict(zip(body.invars, inputs, strict=True))
        edits: list[tuple[int, Edit | tuple[Edits, ...]]] = []

        def read(atom: Any, pattern: Iterator[Any] = pattern) -> Value:
            if type(atom) is not Literal:
                return values.get(atom, UNKNOWN)
            bit = self.bits.get(next(pattern), 0) if is_number(atom) else 0
            return _constant(atom.val, atom.aval, bit)

        for index, eqn in enumerate(body.eqns):
            inner = jaxprs.inner_jaxprs(eqn.params)
            if jaxprs.is_callback(eqn):
                next(pattern)
            patterns = [_part_for(eqn, each, pattern) for each in inner]
            given = list(map(read, eqn.invars))
            if inner and (found := self._inside(eqn, inner, given, patterns, runs)):
                results, inner_edits = found
                edits += [(index, inner_edits)] if any(inner_edits) else []
            else:
                result, literal, slower, edit = judge(eqn, given)
                results = [result] * len(eqn.outvars)
                self.literal |= literal
                if slower:
                    self.slower |= slower
                    self.slower_elements += runs * _size(eqn)
                edits += [] if edit is None else [(index, edit)]
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, body.outvars)), tuple(edits)

    def _inside(
        self,
        eqn: JaxprEqn,
        inner: list[AnyJaxpr],
        given: list[Value],
        patterns: list[Iterator[Any]],
        runs: int,
    ) -> tuple[list[Value], tuple[Edits, ...]] | None:
        """The results and edits of a call, a branch or a loop. None for any other equation."""
        name = eqn.primitive.name
        if operands.is_call(eqn):
            passed = zip(given, operands.barriers(eqn), strict=True)
            inputs = [self._hidden(x) if is_hidden else x for x, is_hidden in passed]
            results, edits = self.through(inner[0], inputs, patterns[0], runs)
            return results, (edits,)
        if name == "cond":
            self.literal |= given[0].numbers
            pairs = zip(inner, patterns, strict=True)
            branches = [self.through(each, given[1:], pattern, runs) for each, pattern in pairs]
            outputs, all_edits = zip(*branches, strict=True)
            if (which := given[0].scalar) is not None:
                return outputs[min(max(int(which), 0), len(inner) - 1)], all_edits
            return [self._hidden(*each) for each in zip(*outputs, strict=True)], all_edits
        if name not in ("scan", "while"):
            return None
        runs *= eqn.params.get("length", _RUNS_OF_A_WHILE_LOOP)
        tested, fixed, starts, stacked = operands.of_loop(eqn, given)
        body = jaxprs.open_jaxpr(inner[0])[0]
        passed_on = zip(body.invars[len(fixed) :], body.outvars[: len(starts)], strict=False)
        # A carry that changes gets a bit of its own, which stands for what is later put into it.
        own = [0 if before is after else self._new_bit() for before, after in passed_on]
        carry = [
            Value(inexact=self._hidden(start).inexact | bit) if bit else start
            for start, bit in zip(starts, own, strict=True)
        ]
        rows = [x if x.scalar is not None else self._hidden(x) for x in stacked]
        outputs, edits = self.through(inner[0], [*fixed, *carry, *rows], patterns[0], runs)
        all_edits = (edits,)
        if name == "while":
            all_edits += (self.through(inner[1], [*tested, *carry], patterns[1], runs)[1],)
        results = list(map(self._hidden, outputs))
        feeds = {bit: results[i].inexact for i, bit in enumerate(own) if bit}
        self.literal = _with_feeds(self.literal, feeds)
        results = [Value(inexact=_with_feeds(x.inexact, feeds)) for x in results]
        kept = [None if bit else start for start, bit in zip(starts, own, strict=True)]
        return [same or new for same, new in itertools.zip_longest(kept, results)], all_edits

    def _hidden(self, *values: Value) -> Value:
        """One of `values`, past a point that XLA may or may not see through."""
        self.literal |= union(x.numbers for x in values if is_special(x))
        return Value(inexact=union(x.numbers | x.inexact for x in values))

    def _new_bit(self) -> int:
        self._used_bits += 1
        return 1 << (self._used_bits - 1)


def _part_for(eqn: JaxprEqn, inner: AnyJaxpr, pattern: Iterator[Any]) -> Iterator[Any]:
    """Take from `pattern` the entries for one of the jaxprs of `eqn`."""
    if not operands.takes_operands(eqn):
        return itertools.repeat(None)
    return iter(list(itertools.islice(pattern, len(inner_fingerprint(inner).numbers))))


def _with_feeds(bits: int, feeds: dict[int, int]) -> int:
    """`bits`, and all that flows into the carries among them in any number of iterations."""
    carries, seen = union(feeds), 0
    while pending := bits & carries & ~seen:
        seen |= (bit := pending & -pending)
        bits |= feeds[bit]
    return bits


def _constant(value: Any, aval: Any, numbers: int) -> Value:
    if not isinstance(aval.dtype, np.dtype) or aval.dtype.itemsize == 0:
        return Value(True, None, numbers)
    with np.errstate(all="ignore"):
        elements = np.asarray(jaxprs.on_host(value)).astype(aval.dtype)
    if aval.shape:
        return Value(True, None, numbers, table=elements)
    return Value(True, elements, numbers)


def _size(eqn: JaxprEqn) -> int:
    is_in_place = eqn.primitive.name == "dynamic_update_slice"
    return math.prod(getattr((eqn.invars[1] if is_in_place else eqn.outvars[0]).aval, "shape", ()))
