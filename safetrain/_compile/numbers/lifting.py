"""Rewrite a jaxpr so that it takes some of its numbers, and its callbacks, from arguments."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

from safetrain._compile.callbacks import TICKET_DTYPE, Route
from safetrain._compile.numbers.alignment import align, check_alignment
from safetrain._compile.numbers.literals import (
    CALLBACK,
    Number,
    Pattern,
    Slot,
    number_of,
    slots_by_dtype,
)
from safetrain._compile.numbers.sharing import Sharing
from safetrain._jax import jaxprs, operands
from safetrain._jax.edits import edited
from safetrain._jax.jaxprs import AnyJaxpr, Atom, J

_TICKET = Slot(TICKET_DTYPE, False, -1)
_Entry: TypeAlias = Number | Slot | Route
"""An entry of a pattern, or the `Route` that is to replace a callback."""


class Lifted:
    """`jaxpr`, changed as `sharing` says.

    Args:
        embedded: Constants to use in place of the inputs at these places.

    Attributes:
        num_arguments: How many precede the jaxpr's own: a vector for each dtype, then any ticket.
        has_callbacks: It takes a ticket, which says whose callbacks to call.
    """

    def __init__(self, jaxpr: Jaxpr, sharing: Sharing, embedded: Mapping[int, np.ndarray]) -> None:
        pattern = sharing.pattern
        self._embedded = {i: (x, jaxprs.array_type(jaxpr.invars[i])) for i, x in embedded.items()}
        self._dtypes = list(slots_by_dtype(pattern))
        self.has_callbacks = CALLBACK in pattern
        self.num_arguments = len(self._dtypes) + self.has_callbacks
        entries = [Route(i) if entry == CALLBACK else entry for i, entry in enumerate(pattern)]
        rewrite = _Rewrite({})
        self._slots = rewrite.inputs_for(entries)
        if self._slots:
            jaxpr = rewrite.of(jaxpr, entries, self._slots)
        self._jaxpr = edited(jaxpr, sharing.edits)

    def __call__(self, *args: jax.Array) -> list[jax.Array]:
        """Evaluate the jaxpr. With callbacks, an added last result is ready once the run ends."""
        ours, inputs = args[: self.num_arguments], list(args[self.num_arguments :])
        vectors = dict(zip(self._dtypes, ours, strict=False))

        def read(slot: Slot) -> jax.Array:
            if slot == _TICKET:
                return ours[-1]
            value = jax.lax.index_in_dim(vectors[slot.dtype], slot.place, keepdims=False)
            return jaxprs.with_weak_type(value) if slot.weak_type else value

        # Like a literal, each value then belongs to no mesh, and can be used under any mesh.
        with jax.sharding.use_abstract_mesh(jaxprs.NO_MESH):
            scalars = list(map(read, self._slots))
            for i, (array, aval) in self._embedded.items():
                inputs[i] = jaxprs.with_weak_type(array) if aval.weak_type else jnp.asarray(array)
        # One call equation would be quicker to trace, but JAX then misses a result's layout.
        results = list(jax.core.eval_jaxpr(self._jaxpr, (), *scalars, *inputs))
        return [*results, jax.lax.bitwise_not(ours[-1])] if self.has_callbacks else results


def with_literals(jaxpr: Jaxpr, pattern: Pattern, literals: Mapping[Slot, object]) -> Jaxpr:
    """`jaxpr`, with these values for its literals in the slots of `pattern`."""
    return _Rewrite(literals).of(jaxpr, pattern, ())


class _Rewrite:
    """Replaces the literal in each slot with its value in `literals`, or else with an input."""

    def __init__(self, literals: Mapping[Slot, object]) -> None:
        self._literals = literals
        # An inner function that is called many times stays one function, to be lowered once.
        self._done: dict[Hashable, AnyJaxpr] = {}

    def inputs_for(self, entries: Iterable[_Entry]) -> tuple[Slot, ...]:
        """The slots that a jaxpr with these entries must be given."""
        needed = (_TICKET if type(entry) is Route else entry for entry in entries)
        slots = (slot for slot in needed if type(slot) is Slot and slot not in self._literals)
        return tuple(dict.fromkeys(slots))

    def of(self, jaxpr: J, entries: Sequence[_Entry], slots: Sequence[Slot]) -> J:
        """`jaxpr`, rewritten. It takes an input for each of `slots` before its own inputs."""
        inputs = {slot: Var(jax.core.ShapedArray((), slot.dtype, slot.weak_type)) for slot in slots}

        def replace(atom: Atom, entry: _Entry | None) -> Atom:
            number = number_of(atom)
            if not isinstance(entry, Slot):
                check_alignment(entry == number)
                return atom
            check_alignment(number is not None and entry[:2] == number[:2])
            return inputs[entry] if entry in inputs else Literal(self._literals[entry], atom.aval)

        equations, results = align(jaxpr, entries)
        eqns = []
        for eqn, callback, inner, given in equations:
            if callback is None and not inner and all(entry is None for _, entry in given):
                eqns.append(eqn)
                continue
            params, inside = eqn.params, [entry for _, part in inner for entry in part]
            passed = self.inputs_for([callback] if callback else inside)
            if type(callback) is Route:
                params = {**params, "callback": callback}
            elif any(type(entry) is not Number for entry in inside):
                params = jaxprs.with_inner_jaxprs(params, [self._once(*x, passed) for x in inner])
            eqn = eqn.replace(params=params, invars=[replace(*pair) for pair in given])
            eqns.append(operands.with_operands(eqn, [inputs[x] for x in passed]) if passed else eqn)
        outvars = [replace(*pair) for pair in results]
        return jaxprs.with_first_inputs(jaxpr, list(inputs.values()), eqns=eqns, outvars=outvars)

    def _once(self, jaxpr: AnyJaxpr, entries: Sequence[_Entry], slots: Sequence[Slot]) -> AnyJaxpr:
        if (key := (id(jaxpr), entries, slots)) not in self._done:
            self._done[key] = self.of(jaxpr, entries, slots)
        return self._done[key]
