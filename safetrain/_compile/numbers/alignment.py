"""Tell which entry of a pattern belongs to which literal, callback or inner jaxpr.

A pattern lists a jaxpr's numbers in the order in which `Fingerprint` meets them. This is the only
other code that knows that order.
"""

import itertools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from jax.extend.core import JaxprEqn

from safetrain._compile.fingerprint import inner_fingerprint
from safetrain._compile.numbers.literals import is_number
from safetrain._jax import jaxprs
from safetrain._jax.jaxprs import AnyJaxpr, Atom
from safetrain._jax.operands import takes_operands

T = TypeVar("T")


class Aligned(NamedTuple, Generic[T]):
    """An equation, with its entries.

    Attributes:
        callback: The entry for its callback, if it has one.
        inner: Each jaxpr inside it, with that jaxpr's entries. There are no entries where the
            equation cannot pass arguments on.
        operands: Each operand, with its entry, or with None if it is not a number.
    """

    eqn: JaxprEqn
    callback: T | None
    inner: list[tuple[AnyJaxpr, tuple[T, ...]]]
    operands: list[tuple[Atom, T | None]]


def align(
    jaxpr: AnyJaxpr, entries: Sequence[T]
) -> tuple[list[Aligned[T]], list[tuple[Atom, T | None]]]:
    """The equations and the results of `jaxpr`, each with its part of `entries`.

    Args:
        entries: One value for each entry of a pattern for `jaxpr`, or no values at all.
    """
    remaining = iter(entries)

    def pair(atoms: Sequence[Atom]) -> list[tuple[Atom, T | None]]:
        return [(atom, next(remaining, None) if is_number(atom) else None) for atom in atoms]

    body, equations = jaxprs.open_jaxpr(jaxpr)[0], []
    for eqn in body.eqns:
        callback = next(remaining, None) if jaxprs.is_callback(eqn) else None
        inner = []
        for each in jaxprs.inner_jaxprs(eqn.params):
            count = len(inner_fingerprint(each).numbers) if entries and takes_operands(eqn) else 0
            inner.append((each, tuple(itertools.islice(remaining, count))))
        equations.append(Aligned(eqn, callback, inner, pair(eqn.invars)))
    results = pair(body.outvars)
    check_alignment(next(remaining, None) is None)
    return equations, results


def check_alignment(is_aligned: bool) -> None:
    if not is_aligned:
        raise AssertionError("A jaxpr's numbers were met in another order than its fingerprint's.")
