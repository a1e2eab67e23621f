"""A key that two jaxprs share only if they compute the same thing.

The printed form of a jaxpr is no such key: it rounds numbers and omits what inner functions
captured. So this walks the equations, and refuses whatever it cannot compare by value.
"""

import enum
import functools
import gc
import logging
import types
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from safetrain._compile.keys import Identity, Key, array_key, is_plain, plain_key
from safetrain._compile.numbers.literals import CALLBACK, Number, number_of
from safetrain._heap import walk
from safetrain._jax import jaxprs, rules
from safetrain._jax.jaxprs import AnyJaxpr, J
from safetrain._jax.operands import takes_operands
from safetrain._types import Function

_SMALL_TABLE_BYTES = 4096
_COMPARED_BY_JAX = (
    enum.Enum,
    jax.core.AbstractValue,
    jax.Device,
    jax.P,
    jax.sharding.AbstractMesh,
    jax.sharding.Mesh,
    jax.sharding.Sharding,
    jax.tree_util.PyTreeDef,
    Primitive,
)
_log = logging.getLogger("safetrain")


class _Incomparable(Exception):
    """The program holds something whose behaviour a key cannot express."""


class Fingerprint:
    """What a jaxpr computes, apart from the values that it captured at its top level.

    Attributes:
        structure: Equal for jaxprs that differ at most in their `numbers`.
        numbers: The scalar literals that could be arguments, and a mark for each callback.
        values: For each of those, the literal's own value, or the callback.
        key: Of `structure` and `numbers`.
        has_user_rules: It holds a user's custom derivative or remat policy, which `key` leaves
            out. Two jaxprs with one key may then differ under a transformation.
        has_callbacks: Which functions they call is left out too.
        inner_jaxprs_with_consts: Those that captured arrays. `key` names them by identity.
        numpy_arrays: Those in the jaxpr's text, with their keys. JAX shares their memory with the
            user, who may change them.
    """

    def __init__(self, jaxpr: AnyJaxpr) -> None:
        self.has_user_rules = self.has_callbacks = False
        self.numbers: list[Number] = []
        self.values: list[Any] = []
        self.inner_jaxprs_with_consts: list[Identity] = []
        self.numpy_arrays: dict[int, tuple[np.ndarray, Hashable]] = {}
        body, consts = jaxprs.open_jaxpr(jaxpr)
        places: dict[Var, int] = {}

        def define(variables: list[Var]) -> Hashable:
            for variable in variables:
                places[variable] = len(places)
            return tuple([variable.aval for variable in variables])

        def use(atoms: Iterable[Var | Literal]) -> Hashable:
            return tuple([self._literal(a) if isinstance(a, Literal) else places[a] for a in atoms])

        # A JAX array cannot change, so the identity of the jaxpr that holds it is enough.
        parts: list[object] = [self._array(x) for x in consts if not isinstance(x, jax.Array)]
        parts.append(define([*body.constvars, *body.invars]))
        inner: dict[int, Fingerprint] = {}
        for eqn in body.eqns:
            params = self._params(eqn, inner)
            parts += eqn.primitive, eqn.ctx, params, use(eqn.invars), define(eqn.outvars)
        self.structure = Key(*parts, use(body.outvars))

    @functools.cached_property
    def key(self) -> Key:
        return Key(self.structure, *self.numbers)

    @property
    def has_user_code(self) -> bool:
        """Whether it holds Python that `key` leaves out."""
        return self.has_user_rules or self.has_callbacks

    def callbacks(self) -> dict[int, Function]:
        """Each callback, by its place among `numbers`."""
        return {i: self.values[i] for i, number in enumerate(self.numbers) if number == CALLBACK}

    def is_current(self) -> bool:
        """Whether no NumPy array has changed since this was taken."""
        return all(array_key(array) == key for array, key in self.numpy_arrays.values())

    def _array(self, value: object) -> Hashable:
        key = array_key(value)
        if isinstance(value, np.ndarray):
            self.numpy_arrays[id(value)] = value, key
        return key

    def _literal(self, literal: Literal) -> Hashable:
        key, number = self._array(literal.val), number_of(literal)
        if number is None:
            return literal.aval, key
        self.numbers.append(number)
        self.values.append(literal.val)
        return literal.aval

    def _params(self, eqn: JaxprEqn, inner: dict[int, "Fingerprint"]) -> Hashable:
        params, rule = eqn.params, None
        if jaxprs.is_callback(eqn):
            self.has_callbacks = True
            self.numbers.append(CALLBACK)
            self.values.append(params["callback"])
            params = {**params, "callback": None}
        elif "callback" in eqn.primitive.name:
            raise _Incomparable("a callback")
        elif jaxprs.has_rule(eqn):
            params, rule = jaxprs.params_without_rule(eqn), rules.rule_key(eqn)
            if rule is None:
                self.has_user_rules, rule = True, "a user's rule"
        return rule, *[(name, self._value(params[name], eqn, inner)) for name in sorted(params)]

    def _value(self, value: object, eqn: JaxprEqn, inner: dict[int, "Fingerprint"]) -> Hashable:
        if is_plain(value):
            return plain_key(value)
        if isinstance(value, jaxprs.JAXPR_TYPES):
            return self._inner(value, eqn, inner)
        if isinstance(value, tuple | list):
            return type(value), *[self._value(item, eqn, inner) for item in value]
        if isinstance(value, np.ndarray):
            return array_key(value)
        if isinstance(value, _COMPARED_BY_JAX):
            return value
        if _is_jax_data(value) and isinstance(value, Hashable):
            return value
        try:
            return rules.code_key(value)
        except rules.UntrustedRule:
            raise _Incomparable(f"a {type(value).__name__}") from None

    def _inner(self, jaxpr: AnyJaxpr, eqn: JaxprEqn, met: dict[int, "Fingerprint"]) -> Hashable:
        inner = met.get(id(jaxpr))
        if inner is None:
            inner = met[id(jaxpr)] = inner_fingerprint(jaxpr)
            self.has_user_rules |= inner.has_user_rules
            self.has_callbacks |= inner.has_callbacks
            self.inner_jaxprs_with_consts += inner.inner_jaxprs_with_consts
            self.numpy_arrays |= inner.numpy_arrays
        if takes_operands(eqn):
            self.numbers += inner.numbers
            self.values += inner.values
            key = inner.structure
        elif inner.has_callbacks:
            raise _Incomparable(f"a callback inside {eqn.primitive}")
        else:
            key = inner.key
        if not captures_arrays(jaxpr):
            return key
        self.inner_jaxprs_with_consts.append(Identity(jaxpr))
        return key, self.inner_jaxprs_with_consts[-1]


def _is_jax_data(value: object) -> bool:
    """Whether `value` is made of JAX's objects and plain data, with no function hidden inside."""

    def without_leaves(items: list[object]) -> list[object]:
        return [x for x in items if not (is_plain(x) or isinstance(x, (type, *_COMPARED_BY_JAX)))]

    def is_allowed(item: object) -> bool:
        is_container = type(item) in (tuple, list, dict, frozenset, types.MappingProxyType)
        return is_container or type(item).__module__.startswith(("jax.", "jaxlib."))

    reached = walk(without_leaves([value]), lambda item: without_leaves(gc.get_referents(item)))
    return all(map(is_allowed, reached))


_inner_fingerprints: weakref.WeakKeyDictionary[AnyJaxpr, Fingerprint] = weakref.WeakKeyDictionary()


def inner_fingerprint(jaxpr: AnyJaxpr) -> Fingerprint:
    """The fingerprint of a jaxpr inside a comparable jaxpr, such as a loop's body. It is cached."""
    found = _inner_fingerprints.get(jaxpr)
    if found is None or not found.is_current():
        found = _inner_fingerprints[jaxpr] = Fingerprint(jaxpr)
    return found


def fingerprint(jaxpr: Jaxpr) -> Fingerprint | None:
    """The fingerprint of `jaxpr`, or None where sharing its program cannot be shown safe."""
    try:
        return _of_whole(jaxpr)
    except _Incomparable as reason:
        _log.debug("Not sharing %s: it has %s.", jaxpr.debug_info.func_name, reason)
    except TypeError:
        message = "Not sharing %s, because safetrain failed to read its equations."
        _log.warning(message, jaxpr.debug_info.func_name, exc_info=True)
    return None


def obstacle_to_sharing(jaxpr: Jaxpr) -> str | None:
    """What `jaxpr` has that keeps a function which is built anew from finding its program."""
    try:
        by_identity = _of_whole(jaxpr).inner_jaxprs_with_consts
    except _Incomparable as reason:
        return str(reason)
    return "an inner function that closes over arrays" if by_identity else None


def _of_whole(jaxpr: Jaxpr) -> Fingerprint:
    if not jaxprs.has_only_host_effects(jaxpr):
        raise _Incomparable("effects")
    return Fingerprint(jaxpr)


def captures_arrays(jaxpr: AnyJaxpr) -> bool:
    """Whether `jaxpr` captured more than small NumPy tables, which are part of its text."""
    return any(
        isinstance(const, jax.Array) or np.asarray(const).nbytes > _SMALL_TABLE_BYTES
        for const in jaxprs.open_jaxpr(jaxpr)[1]
    )


def copy_for_cache(jaxpr: J, copies: dict[int, AnyJaxpr] | None = None) -> J:
    """A copy of `jaxpr` that stays true to its fingerprint and keeps nothing of the user's alive.

    It has its own NumPy arrays, and no user's rule or callback, which may refer to anything.
    Inner jaxprs with constants are copied too, so that the originals can die and evict it.
    """
    copies = {} if copies is None else copies

    def copy_inner(inner: AnyJaxpr) -> AnyJaxpr:
        if id(inner) not in copies:
            found = inner_fingerprint(inner)
            holds = found.has_user_code, found.numpy_arrays, found.inner_jaxprs_with_consts
            must_copy = any(holds) or captures_arrays(inner)
            copies[id(inner)] = copy_for_cache(inner, copies) if must_copy else inner
        return copies[id(inner)]

    def copy_array(value: object) -> object:
        return value.copy() if isinstance(value, np.ndarray) else value

    def copy_atom(atom: Var | Literal) -> Var | Literal:
        return Literal(copy_array(atom.val), atom.aval) if isinstance(atom, Literal) else atom

    body, consts = jaxprs.open_jaxpr(jaxpr)
    eqns = []
    for eqn in body.eqns:
        if jaxprs.has_rule(eqn) and rules.rule_key(eqn) is None:
            eqn = jaxprs.without_rule(eqn)
        if jaxprs.inner_jaxprs(eqn.params):
            eqn = eqn.replace(params=jaxprs.map_inner_jaxprs(copy_inner, eqn.params))
        elif jaxprs.is_callback(eqn):
            eqn = eqn.replace(params={**eqn.params, "callback": None})
        if Literal in map(type, eqn.invars):
            eqn = eqn.replace(invars=list(map(copy_atom, eqn.invars)))
        eqns.append(eqn)
    outvars = list(map(copy_atom, body.outvars))
    return jaxprs.replaced(jaxpr, list(map(copy_array, consts)), eqns=eqns, outvars=outvars)
