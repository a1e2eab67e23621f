"""Wrap a user's function so that errors and profiles still name it and its arguments."""

import functools
from collections.abc import Callable
from typing import TypeVar

from safetrain._types import Function

F = TypeVar("F", bound=Function)


def named_like(fn: Function) -> Callable[[F], F]:
    """`functools.wraps`, for any callable, and without copying its attributes."""

    def decorate(wrapper: F) -> F:
        inner = fn
        while not hasattr(inner, "__name__"):
            if isinstance(inner, functools.partial):
                inner = inner.func
            elif hasattr(inner, "__wrapped__"):
                inner = inner.__wrapped__
            else:
                break
        wrapper.__name__ = str(getattr(inner, "__name__", type(inner).__name__))
        wrapper.__qualname__ = str(getattr(inner, "__qualname__", wrapper.__name__))
        vars(wrapper)["__wrapped__"] = fn
        return wrapper

    return decorate
