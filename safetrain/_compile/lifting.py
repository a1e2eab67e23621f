"""Rewrite a jaxpr so that it takes some of its numbers, and its callbacks, from arguments.

This meets the numbers in the order that `Fingerprint` lists them, and checks that it does.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from safetrain._compile.callbacks import TICKET_DTYPE, Route
from safetrain._compile.fingerprint import inner_fingerprint
from safetrain._compile.numbers import CALLBACK, Pattern, Slot, number_of, slots_by_dtype
from safetrain._compile.sharing import Sharing
from safetrain._jax import jaxprs, operands
from safetrain._jax.edits import edited
from safetrain._jax.jaxprs import AnyJaxpr

_TICKET = Slot(TICKET_DTYPE, False, -1)


class Lifted:
    """`jaxpr`, changed as `sharing` says.

    Args:
        embedded: Constants to use in place of these inputs.

    Attributes:
        num_arguments: How many come before the jaxpr's own: the vectors, then any ticket.
        has_callbacks: It takes a ticket, which says whose callbacks to call.
    """

    def __init__(self, jaxpr: Jaxpr, sharing: Sharing, embedded: Mapping[int, np.ndarray]) -> None:
        pattern = sharing.pattern
        self._embedded: dict[int, tuple[np.ndarray, Any]]
        self._embedded = {i: (x, jaxpr.invars[i].aval) for i, x in embedded.items()}
        self._dtypes = list(slots_by_dtype(pattern))
        self.has_callbacks = CALLBACK in pattern
        self.num_arguments = len(self._dtypes) + self.has_callbacks
        self._slots: list[Slot] = []
        if self.num_arguments:
            body = _Rewrite(pattern, None).whole(jaxpr)
            self._slots = list(body.inputs)
            jaxpr = body.taking(self._slots)
        self._jaxpr = edited(jaxpr, sharing.edits)

    def __call__(self, *args: Any) -> list[Any]:
        """Evaluate it. With callbacks, one more result follows, which only says that it is done."""
        ours, inputs = args[: self.num_arguments], list(args[self.num_arguments :])
        vectors = dict(zip(self._dtypes, ours, strict=False))

        def read(slot: Slot) -> Any:
            if slot == _TICKET:
                return ours[-1]
            value = jax.lax.index_in_dim(vectors[slot.dtype], slot.place, keepdims=False)
            return jaxprs.with_weak_type(value) if slot.weak_type else value

        # Like a literal, each then belongs to no mesh, and can be used under any.
        with jax.sharding.use_abstract_mesh(jaxprs.NO_MESH):
            scalars = list(map(read, self._slots))
            for i, (array, aval) in self._embedded.items():
                inputs[i] = jaxprs.with_weak_type(array) if aval.weak_type else jnp.asarray(array)
        results = list(jax.core.eval_jaxpr(self._jaxpr, (), *scalars, *inputs))
        return [*results, jax.lax.bitwise_not(ours[-1])] if self.has_callbacks else results


def with_literals(jaxpr: Jaxpr, pattern: Pattern, literals: Mapping[Slot, Any]) -> Jaxpr:
    """`jaxpr`, with these values for its literals in the slots of `pattern`."""
    return _Rewrite(pattern, literals).whole(jaxpr).taking([])


class _Body:
    """One jaxpr, while it is rewritten.

    Attributes:
        inputs: A variable for each slot that it reads.
    """

    def __init__(self, original: AnyJaxpr) -> None:
        self._original = original
        self.eqns: list[JaxprEqn] = []
        self.outvars: list[Any] = []
        self.inputs: dict[Slot, Var] = {}

    def input(self, slot: Slot) -> Var:
        if slot not in self.inputs:
            self.inputs[slot] = Var(jax.core.ShapedArray((), slot.dtype, slot.weak_type))
        return self.inputs[slot]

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

    def _body(self, jaxpr: AnyJaxpr) -> _Body:
        body, old = _Body(jaxpr), jaxprs.open_jaxpr(jaxpr)[0]
        operand = functools.partial(self._operand, body)
        for eqn in old.eqns:
            params, slots = eqn.params, []
            if jaxprs.is_callback(eqn):
                _check(self._pattern[self._next] == CALLBACK)
                params, slots = {**params, "callback": Route(self._next)}, [_TICKET]
                self._next += 1
            elif (inner := jaxprs.inner_jaxprs(params)) and operands.takes_operands(eqn):
                new, slots = self._inner(inner)
                params = jaxprs.with_inner_jaxprs(params, new)
            eqn = eqn.replace(params=params, invars=list(map(operand, eqn.invars)))
            extra = list(map(body.input, slots))
            body.eqns.append(operands.with_operands(eqn, extra) if extra else eqn)
        body.outvars = list(map(operand, old.outvars))
        return body

    def _inner(self, inner: list[AnyJaxpr]) -> tuple[list[AnyJaxpr], list[Slot]]:
        """The jaxprs of one equation, rewritten, and the slots that they now take."""
        start = self._next
        end = start + sum(len(inner_fingerprint(jaxpr).numbers) for jaxpr in inner)
        part = self._pattern[start:end]
        key = *map(id, inner), part, start if CALLBACK in part else None
        if not any(type(entry) is Slot or entry == CALLBACK for entry in part):
            self._done[key] = inner, []
        elif key not in self._done:
            bodies = list(map(self._body, inner))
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


def _check(in_step: bool) -> None:
    if not in_step:
        raise AssertionError("A jaxpr's numbers were met in another order than its fingerprint's.")
