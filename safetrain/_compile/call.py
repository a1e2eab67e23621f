"""A call and its signature. We reuse a trace when `jax.jit` would, and at no other time."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import jax
from jax.api_util import shaped_abstractify
from jax.tree_util import PyTreeDef

from safetrain._guard.guard import unguarded
from safetrain._jax.checks import verify
from safetrain._jax.settings import trace_settings
from safetrain._types import Args, Function, Kwargs


class Miss(Exception):
    """A program was given a call that it cannot run, such as one with another signature."""


class Signature(NamedTuple):
    """What JAX looks at, apart from static arguments, to decide whether to trace a call."""

    tree: PyTreeDef
    types: tuple[jax.core.AbstractValue, ...]
    settings: Hashable


class Call(NamedTuple):
    """`fn(*args, **kwargs)`, with its signature and the leaves of its arguments."""

    fn: Function
    args: Args
    kwargs: Kwargs
    signature: Signature
    leaves: list[jax.Array]


def signature_of(args: Args, kwargs: Kwargs) -> tuple[Signature, list[jax.Array]]:
    """The signature of a call made now, and the leaves of its arguments."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    return Signature(tree, tuple(map(shaped_abstractify, leaves)), settings()), leaves


def settings() -> Hashable:
    """A key for the settings that JAX traces under."""
    verify()
    with unguarded():
        return trace_settings()


def any_deleted(leaves: Iterable[object]) -> bool:
    """Whether an array among `leaves` has been deleted, as a donated one is."""
    arrays = (x for x in leaves if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    return any(array.is_deleted() for array in arrays)


def is_builtin(tree: PyTreeDef) -> bool:
    """Whether `tree` is made of tuples, lists, None and dicts with string keys alone."""
    node = tree.node_data()
    if node is None:
        return True
    kind, data = node
    if kind is dict:
        plain = all(type(key) is str for key in data)
    else:
        is_tuple = issubclass(kind, tuple) and "<locals>" not in kind.__qualname__
        plain = data is None and (is_tuple or kind in (list, type(None)))
    return plain and all(map(is_builtin, tree.children()))
