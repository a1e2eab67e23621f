"""Tell JAX's own derivative rules, such as relu's, from a user's.

A rule is Python that runs later, when a jaxpr is transformed, so a trace says nothing about it. A
user's rule can read anything and is never equal to another. JAX's own read only their arguments, so
they can be compared by which function they are. Whatever is not recognised here is a user's.
"""

import dataclasses
import sys
import types
from collections.abc import Hashable
from typing import Any, TypeGuard

import numpy as np
from jax.extend.core import JaxprEqn

from safetrain._jax.jaxprs import CUSTOM_JVP
from safetrain._types import Args, Function

_TRUSTED_MODULES = ("jax.", "safetrain._optimizers.radam")  # RAdam has a rule of ours.
_DEEPEST_CLOSURE = 8


class UntrustedRule(Exception):
    """A rule is not known to be made of JAX's own code and constants alone."""


def rule_key(eqn: JaxprEqn) -> Hashable | None:
    """Which of JAX's own rules `eqn` holds, or None for any other rule."""
    try:
        if eqn.primitive is CUSTOM_JVP:
            return _jvp_key(eqn.params["jvp_jaxpr_fun"]), eqn.params["num_consts"]
        return code_key(eqn.params["policy"])
    except (
        UntrustedRule,
        AttributeError,
        KeyError,
    ):  # `checks.verify` reports a changed JAX.
        return None


def _jvp_key(thunk: Any) -> Hashable:
    # The equation holds a memoised function that traces the rule, inside JAX's wrappers.
    rule = _closure(_closure(thunk.f)["fn"])["jvp"]
    wrappers = [_wrapper_key(wrapper.__name__, args) for wrapper, args in rule.transforms]
    if rule.params:
        raise UntrustedRule
    if _is_trusted_function(rule.f) and "jvp_jaxpr_fun" in _closure(rule.f):
        # The equation came from evaluating another equation, whose rule this rule calls.
        return *wrappers, _jvp_key(_closure(rule.f)["jvp_jaxpr_fun"])
    return *wrappers, code_key(rule.f)


def _wrapper_key(name: str, args: Args) -> Hashable:
    if name == "_flatten_jvp":
        return name
    if name == "batch_custom_jvp_subtrace":  # Under `vmap`. The last argument is the mapped axes.
        return name, code_key(args[-1])
    if name == "_prepend_static_args":  # The values of `nondiff_argnums`.
        return name, *(code_key(boxed.val) for boxed in args[0])
    raise UntrustedRule


def code_key(value: object, depth: int = 0) -> Hashable:
    """A key for one of JAX's own functions, with all that it closes over.

    Raises:
        UntrustedRule: `value` is or holds something other than JAX's code and plain data.
    """

    def keys(*values: object) -> tuple[Hashable, ...]:
        return tuple(code_key(item, depth + 1) for item in values)

    kind: type = type(value)
    if depth > _DEEPEST_CLOSURE:
        raise UntrustedRule
    if kind in (type(None), bool, int, float, str) or isinstance(value, np.dtype):
        return kind, repr(value)
    if type(value) is tuple:
        return keys(*value)
    if type(value) is set or type(value) is frozenset:
        return frozenset(keys(*value))
    if callable(value) and _is_trusted_global(value):
        return value
    if _is_trusted_function(value):
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).values())
        return value.__code__, keys(*_closure(value).values(), *defaults)
    if dataclasses.is_dataclass(kind) and _is_trusted(kind.__module__):
        return kind, keys(*(getattr(value, f.name) for f in dataclasses.fields(kind)))
    raise UntrustedRule


def _is_trusted(module: object) -> bool:
    return str(module).startswith(_TRUSTED_MODULES)


def _is_trusted_function(value: object) -> TypeGuard[types.FunctionType]:
    return isinstance(value, types.FunctionType) and _is_trusted(value.__globals__.get("__name__"))


def _is_trusted_global(value: object) -> bool:
    """Whether a trusted module holds `value`. `functools.wraps` can give anything JAX's names."""
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    return _is_trusted(module) and vars(sys.modules.get(module, sys)).get(name) is value


def _closure(fn: Function) -> dict[str, Any]:
    try:
        contents = [cell.cell_contents for cell in fn.__closure__ or ()]
    except ValueError:  # A variable that is not set yet.
        raise UntrustedRule from None
    return dict(zip(fn.__code__.co_freevars, contents, strict=True))
