"""The extras that a user's function asks for, by the names of its parameters."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any


def asked_for(
    fn: Callable[..., Any], positional: int, names: Collection[str], flags: Collection[str] = ()
) -> list[str]:
    """Which of `names` and `flags` are parameters of `fn`, after its first `positional`.

    One of `names` that has a default other than None, as in `key=my_key`, keeps that value. So does
    any parameter that `functools.partial` has bound.
    """
    try:
        parameters = list(inspect.signature(fn).parameters.values())[positional:]
    except (TypeError, ValueError):
        return []
    asked = [
        p.name
        for p in parameters
        if p.name in flags or (p.name in names and (p.default is p.empty or p.default is None))
    ]
    return [name for name in asked if name not in _bound_keywords(fn)]


def _bound_keywords(fn: Callable[..., Any]) -> set[str]:
    """Those that a `functools.partial` has filled in, which a signature shows as mere defaults."""
    fn = inspect.unwrap(fn, stop=lambda each: isinstance(each, functools.partial))
    if not isinstance(fn, functools.partial):
        return set()
    inner = getattr(fn.func, "fun", fn.func)  # `jax.tree_util.Partial` wraps an inner partial.
    return {*fn.keywords, *_bound_keywords(inner)}
