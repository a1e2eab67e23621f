"""A key that two jaxprs share only if they compute the same thing.

The printed form of a jaxpr is no such key: it rounds numbers and omits what inner functions
captured. So this walks the equations, and refuses whatever it cannot compare by value.
"""

import enum
import functools
import types
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np

from safetrain._compat import JAXPR_TYPES, map_inner_jaxprs, open_jaxpr, with_equations
from safetrain._compile.keys import Identity, Key, is_plain, plain_key

_CUSTOM_DERIVATIVES = (jex.primitives.custom_jvp_call_p, jex.primitives.custom_vjp_call_p)
_SMALL_TABLE_BYTES = 4096


class Unshareable(Exception):
    """The program holds something whose behaviour a key cannot express."""


class Fingerprint:
    """What a jaxpr computes, apart from the values that it captured at its top level.

    Attributes:
        key: Equal for jaxprs that give equal results when they are run.
        has_rules: It holds custom derivatives or remat policies, which `key` leaves out. Two
            jaxprs with one key may then differ under a transformation.
        captors: Inner jaxprs that captured arrays. `key` names them by identity.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.has_rules = False
        self.captors: list[Identity] = []
        jaxpr, _ = open_jaxpr(jaxpr)
        numbers: dict[Any, int] = {}

        def define(variables: Any) -> tuple[Any, ...]:
            for variable in variables:
                numbers[variable] = len(numbers)
            return tuple(variable.aval for variable in variables)

        def use(atoms: Any) -> tuple[Any, ...]:
            return tuple(
                (a.aval, _array_key(a.val)) if type(a) is jex.Literal else numbers[a] for a in atoms
            )

        parts: list[Any] = [define([*jaxpr.constvars, *jaxpr.invars])]
        for eqn in jaxpr.eqns:
            parts += eqn.primitive, eqn.ctx, self._params(eqn), use(eqn.invars), define(eqn.outvars)
        self.key = Key(*parts, use(jaxpr.outvars))

    def _params(self, eqn: Any) -> Hashable:
        if "callback" in eqn.primitive.name:
            raise Unshareable
        params = eqn.params
        if eqn.primitive in _CUSTOM_DERIVATIVES:
            self.has_rules = True
            return self._value(params["call_jaxpr"])
        if params.get("policy") is not None and "prevent_cse" in params:
            self.has_rules = True
            params = {**params, "policy": None}
        return tuple((name, self._value(value)) for name, value in sorted(params.items()))

    def _value(self, value: Any) -> Hashable:
        if is_plain(value):
            return plain_key(value)
        if isinstance(value, JAXPR_TYPES):
            return self._inner(value)
        if isinstance(value, tuple | list):
            return type(value), *map(self._value, value)
        if isinstance(value, np.ndarray):
            return _array_key(value)
        if isinstance(value, enum.Enum | frozenset | jax.sharding.Mesh):
            return value
        if isinstance(value, types.FunctionType):
            ours = value.__module__.startswith("jax.") and not value.__closure__
        else:
            ours = type(value).__module__.startswith(("jax.", "jaxlib.")) and not callable(value)
        if not ours or not isinstance(value, Hashable):
            raise Unshareable
        return value

    def _inner(self, jaxpr: Any) -> Hashable:
        inner = _fingerprint(jaxpr)
        self.has_rules |= inner.has_rules
        self.captors += inner.captors
        if not captures_arrays(jaxpr):
            return inner.key, *map(_array_key, open_jaxpr(jaxpr)[1])
        self.captors.append(Identity(jaxpr))
        return self.captors[-1]


_known: weakref.WeakKeyDictionary[Any, Fingerprint] = weakref.WeakKeyDictionary()


def _fingerprint(jaxpr: Any) -> Fingerprint:
    found = _known.get(jaxpr)
    if found is None:
        found = _known[jaxpr] = Fingerprint(jaxpr)
    return found


def fingerprint(jaxpr: Any) -> Fingerprint | None:
    """The fingerprint of `jaxpr`, or None where sharing its program cannot be shown safe."""
    if jaxpr.effects:
        return None
    try:
        return Fingerprint(jaxpr)
    except (Unshareable, TypeError):  # TypeError: a parameter that claims a hash and has none
        return None


def captures_arrays(jaxpr: Any) -> bool:
    """Whether `jaxpr` captured more than small host tables, which are part of its text."""
    return any(
        isinstance(const, jax.Array) or np.asarray(const).nbytes > _SMALL_TABLE_BYTES
        for const in open_jaxpr(jaxpr)[1]
    )


def _array_key(value: Any) -> Hashable:
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def detached(jaxpr: Any, keep_rules: bool) -> Any:
    """A copy of `jaxpr` for the cache, which keeps neither its captors nor its rules alive.

    A derivative rule is a user's closure, and may refer to anything.
    """

    def copy(inner: Any) -> Any:
        found = _fingerprint(inner)
        holds_something = found.has_rules or found.captors or captures_arrays(inner)
        return detached(inner, keep_rules) if holds_something else inner

    eqns = []
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        params = map_inner_jaxprs(copy, eqn.params)
        if eqn.primitive in _CUSTOM_DERIVATIVES and not keep_rules:
            blank = _ruleless_call()
            eqn = eqn.replace(primitive=blank.primitive)
            params = {**blank.params, "call_jaxpr": params["call_jaxpr"]}
        eqns.append(eqn.replace(params=params))
    return with_equations(jaxpr, eqns)


@functools.cache
def _ruleless_call() -> Any:
    def refuse(primals: Any, tangents: Any) -> Any:
        raise AssertionError("A program shared without its derivative rules was differentiated.")

    call = jax.custom_jvp(lambda x: x)
    call.defjvp(refuse)
    with jax.core.eval_context():
        return jax.make_jaxpr(call)(0.0).eqns[0]
