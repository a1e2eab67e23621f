"""When `jax.jit` would reuse a trace. We reuse one then, and at no other time."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
from jax.api_util import shaped_abstractify
from jax.tree_util import PyTreeDef

from safetrain._guard.guard import unguarded
from safetrain._jax.checks import verify
from safetrain._jax.settings import trace_settings

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Miss(Exception):
    """A program was given a call whose signature it was not traced for."""


class Signature(NamedTuple):
    """What JAX looks at, apart from static arguments, to decide whether to trace a call."""

    tree: PyTreeDef
    types: tuple[jax.core.AbstractValue, ...]
    settings: Hashable


def signature_of(args: Args, kwargs: Kwargs) -> tuple[Signature, list[Any]]:
    """The signature of a call made now, and the leaves of its arguments."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    return Signature(tree, tuple(map(shaped_abstractify, leaves)), settings()), leaves


def settings() -> Hashable:
    """A key for the settings that JAX traces under."""
    verify()
    with unguarded():
        return trace_settings()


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
