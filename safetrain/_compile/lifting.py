"""Rewrite a jaxpr so that it takes some of its numbers, and its callbacks, from arguments.

This meets the numbers in the order that `Fingerprint` lists them, and checks that it does.
"""

import enum
import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from safetrain._compile.callbacks import TICKET_DTYPE, Route
from safetrain._compile.fingerprint import inner_fingerprint
from safetrain._compile.numbers import CALLBACK, Pattern, Slot, number_of, slots_by_dtype
from safetrain._jax import divisions, jaxprs, operands
from safetrain._jax.jaxprs import AnyJaxpr

_TICKET = Slot(TICKET_DTYPE, False, -1)


class _Kind(enum.IntEnum):
    """What a value is computed from. A result has the highest kind among its operands."""

    CONSTANT = 0
    LIFTED = 1  # It would have been folded, had the slots been literals.
    PASSED = 2  # The same, but only once XLA had inlined its function, and rewritten its divisions.
    DYNAMIC = 3


_FROM_SLOTS = frozenset({_Kind.LIFTED, _Kind.PASSED})


class Lifted:
    """`jaxpr`, with the slots of `pattern` as arguments.

    Attributes:
        num_arguments: How many come before the jaxpr's own: the vectors, then any ticket.
        has_callbacks: It takes a ticket, which says whose callbacks to call.
    """

    def __init__(self, jaxpr: Jaxpr, pattern: Pattern) -> None:
        self._dtypes = list(slots_by_dtype(pattern))
        self.has_callbacks = CALLBACK in pattern
        self.num_arguments = len(self._dtypes) + self.has_callbacks
        self._slots: list[Slot] = []
        self._jaxpr = jaxpr
        if self.num_arguments:
            body = _Rewrite(pattern, None).whole(jaxpr)
            self._slots = list(body.inputs)
            self._jaxpr = body.taking(self._slots)

    def __call__(self, *args: Any) -> list[Any]:
        """Evaluate it. With callbacks, one more result follows, which only says that it is done."""
        ours, args = args[: self.num_arguments], args[self.num_arguments :]
        vectors = dict(zip(self._dtypes, ours, strict=False))

        def read(slot: Slot) -> Any:
            if slot == _TICKET:
                return ours[-1]
            value = jax.lax.index_in_dim(vectors[slot.dtype], slot.place, keepdims=False)
            return jaxprs.with_weak_type(value) if slot.weak_type else value

        # Like a literal, each then belongs to no mesh, and can be used under any.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            scalars = list(map(read, self._slots))
        results = list(jax.core.eval_jaxpr(self._jaxpr, (), *scalars, *args))
        return [*results, jax.lax.bitwise_not(ours[-1])] if self.has_callbacks else results


def with_literals(jaxpr: Jaxpr, pattern: Pattern, literals: Mapping[Slot, Any]) -> Jaxpr:
    """`jaxpr`, with these values for its literals in the slots of `pattern`."""
    return _Rewrite(pattern, literals).whole(jaxpr).taking([])


class _Body:
    """One jaxpr, while it is rewritten.

    Attributes:
        inputs: A variable for each slot that it reads.

    Args:
        kinds: Of the jaxpr's own inputs, where they are known.
    """

    def __init__(self, original: AnyJaxpr, kinds: Sequence[_Kind]) -> None:
        self._original = original
        self.eqns: list[JaxprEqn] = []
        self.outvars: list[Any] = []
        self.inputs: dict[Slot, Var] = {}
        passed = [_Kind.PASSED if kind == _Kind.LIFTED else kind for kind in kinds]
        invars = jaxprs.open_jaxpr(original)[0].invars
        self._kinds: dict[Var, _Kind] = dict(zip(invars, passed, strict=False))

    def input(self, slot: Slot) -> Var:
        if slot not in self.inputs:
            self.inputs[slot] = Var(jax.core.ShapedArray((), slot.dtype, slot.weak_type))
            self._kinds[self.inputs[slot]] = _Kind.DYNAMIC if slot == _TICKET else _Kind.LIFTED
        return self.inputs[slot]

    def kind(self, atom: Any) -> _Kind:
        return _Kind.CONSTANT if type(atom) is Literal else self._kinds.get(atom, _Kind.DYNAMIC)

    def add(self, eqn: JaxprEqn) -> None:
        """Append `eqn`. A division is made to round as it would have with literals."""
        kinds = list(map(self.kind, eqn.invars))
        kind = max(kinds, default=_Kind.DYNAMIC)  # XLA does not fold `iota`.
        if kind != _Kind.DYNAMIC:
            is_call = bool(jaxprs.inner_jaxprs(eqn.params))  # Its arrays may come from one.
            folded = [x for x in eqn.outvars if not is_call or getattr(x.aval, "shape", None) == ()]
            self._kinds.update(dict.fromkeys(folded, kind))
        if not divisions.is_division(eqn):
            self.eqns.append(eqn)
        elif kinds[0] >= _Kind.PASSED and kinds[1] in _FROM_SLOTS:
            self.eqns += divisions.by_reciprocal(eqn)
        elif kinds == [_Kind.LIFTED, _Kind.CONSTANT]:
            self.eqns += divisions.exactly(eqn)
        else:
            self.eqns.append(eqn)

    def taking(self, slots: Sequence[Slot]) -> Any:
        first = list(map(self.input, slots))
        return jaxprs.with_first_inputs(self._original, first, eqns=self.eqns, outvars=self.outvars)


class _Rewrite:
    """One pass over a jaxpr. With `literals`, slots are filled from them and not from inputs."""

    def __init__(self, pattern: Pattern, literals: Mapping[Slot, Any] | None) -> None:
        self._pattern, self._literals = pattern, literals
        self._next = 0
        # An inner function that is called many times stays one function, to be lowered once.
        self._done: dict[Hashable, tuple[list[AnyJaxpr], list[Slot]]] = {}

    def whole(self, jaxpr: Jaxpr) -> _Body:
        body = self._body(jaxpr)
        _check(self._next == len(self._pattern))
        return body

    def _body(self, jaxpr: AnyJaxpr, kinds: Sequence[_Kind] = ()) -> _Body:
        body, old = _Body(jaxpr, kinds), jaxprs.open_jaxpr(jaxpr)[0]
        operand = functools.partial(self._operand, body)
        for eqn in old.eqns:
            params, slots = eqn.params, []
            if jaxprs.is_callback(eqn):
                _check(self._pattern[self._next] == CALLBACK)
                params, slots = {**params, "callback": Route(self._next)}, [_TICKET]
                self._next += 1
            elif (inner := jaxprs.inner_jaxprs(params)) and operands.takes_operands(eqn):
                new, slots = self._inner(inner, self._kinds_passed(body, eqn, inner))
                params = jaxprs.map_inner_jaxprs(functools.partial(_next_of, iter(new)), params)
            eqn = eqn.replace(params=params, invars=list(map(operand, eqn.invars)))
            body.add(operands.with_operands(eqn, list(map(body.input, slots))) if slots else eqn)
        body.outvars = list(map(operand, old.outvars))
        return body

    def _kinds_passed(self, body: _Body, eqn: JaxprEqn, inner: list[AnyJaxpr]) -> tuple[_Kind, ...]:
        """Those of an inner `jit`'s operands, since XLA inlines it. Its own numbers come first."""
        if eqn.primitive is not jaxprs.JIT or self._literals is not None:
            return ()
        places = itertools.count(self._next + len(inner_fingerprint(inner[0]).numbers))
        return tuple(
            _Kind.LIFTED
            if number_of(atom) is not None and type(self._pattern[next(places)]) is Slot
            else body.kind(atom)
            for atom in eqn.invars
        )

    def _inner(
        self, inner: list[AnyJaxpr], kinds: tuple[_Kind, ...]
    ) -> tuple[list[AnyJaxpr], list[Slot]]:
        """The jaxprs of one equation, rewritten, and the slots that they now take."""
        start = self._next
        end = start + sum(len(inner_fingerprint(jaxpr).numbers) for jaxpr in inner)
        part = self._pattern[start:end]
        key = *map(id, inner), part, kinds, start if CALLBACK in part else None
        takes_any = any(type(entry) is Slot or entry == CALLBACK for entry in part)
        if not takes_any and _FROM_SLOTS.isdisjoint(kinds):
            self._done[key] = inner, []
        elif key not in self._done:
            bodies = [self._body(jaxpr, kinds) for jaxpr in inner]
            _check(self._next == end)
            slots = list(dict.fromkeys(slot for body in bodies for slot in body.inputs))
            self._done[key] = [body.taking(slots) for body in bodies], slots
        self._next = end
        return self._done[key]

    def _operand(self, body: _Body, atom: Any) -> Any:
        if (number := number_of(atom)) is None:
            return atom
        entry = self._pattern[self._next]
        self._next += 1
        if not isinstance(entry, Slot):
            _check(entry == number)
            return atom
        _check(entry[:2] == number[:2])
        if self._literals is None:
            return body.input(entry)
        return Literal(self._literals[entry], atom.aval)


def _next_of(items: Iterator[AnyJaxpr], _: AnyJaxpr) -> AnyJaxpr:
    return next(items)


def _check(in_step: bool) -> None:
    if not in_step:
        raise AssertionError("A jaxpr's numbers were met in another order than its fingerprint's.")
