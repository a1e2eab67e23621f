"""Warn, once, about a function that keeps compiling, and say which argument is the cause."""

import collections
import contextlib
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax

from safetrain._compile.keys import is_plain
from safetrain._support import type_name
from safetrain.errors import RecompileWarning

# More than `pad_to_bucket` causes for lengths up to 131,072.
_TOO_MANY = 16
_NOT_THE_USERS = ("safetrain.", "jax.", "flax.")
_REMEDIES = {
    "shape": "Pad it to one of a few lengths, with safetrain.pad_to_bucket.",
    "static": "It is static. Pass it as an ordinary argument, or give it fewer values.",
    "number": "If it sets a length, give it fewer values, or pass it as an array.",
    "tree": "Give it the same keys and the same number of entries each time, or stack them.",
}


class _Count(threading.local):
    programs = 0


count = _Count()
"""`count.programs` is how many programs this thread has had to make."""

saved: collections.Counter[str] = collections.Counter()
"""How many compiles upstream would have made in this process and we did not, by their kind."""


def count_one() -> None:
    count.programs += 1


def by_name(fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call, by the names that `fn` has for them."""
    with contextlib.suppress(TypeError, ValueError):  # A builtin without a signature.
        return dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
    return {"args": args, **kwargs}


def users_line() -> tuple[str, int]:
    """The nearest caller outside safetrain, JAX and Flax, and its `stacklevel` from our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    return f"{frame.f_code.co_filename}:{frame.f_lineno}", level


class Listener(Protocol):
    """Is told of the calls of a function that have to compile."""

    def note(self, fn: Any, args: Any, kwargs: Any, statics: Mapping[str, Any] = {}) -> None: ...


class Recompiles:
    """The compiles of one function.

    Args:
        arguments: Takes a call's function, `args` and `kwargs` to what the user passed, by name.
    """

    def __init__(self, name: str, arguments: Callable[..., dict[str, Any]] = by_name) -> None:
        self._name, self._arguments = name, arguments
        self._count, self._changes = 0, Changes()

    def note(self, fn: Any, args: Any, kwargs: Any, statics: Mapping[str, Any] = {}) -> None:
        """A call with these arguments has had to compile."""
        self._count += 1
        # Most functions compile once or twice, and need not pay for a description.
        if not _TOO_MANY // 2 <= self._count <= _TOO_MANY:
            return
        self._changes.add(self._arguments(fn, args, kwargs), statics)
        if self._count == _TOO_MANY:
            line, level = users_line()
            cause, self._changes = self._changes.cause(), Changes()
            message = f"{self._name} has compiled {_TOO_MANY} times, now at {line}. {cause}"
            warnings.warn(message, RecompileWarning, level)


class Changes:
    """What differs from call to call. It keeps descriptions of arguments, and no argument."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, str], str] = {}
        self._changes: collections.Counter[tuple[str, str]] = collections.Counter()
        self._examples: dict[tuple[str, str], tuple[str, str]] = {}

    def add(self, arguments: dict[str, Any], statics: Mapping[str, Any]) -> None:
        now = _describe(arguments)
        now.update({(name, "static"): _shown(value) for name, value in statics.items()})
        for what, text in now.items():
            if self._last.get(what, text) != text:
                self._changes[what] += 1
                self._examples[what] = self._last[what], text
        self._last = now

    def cause(self) -> str:
        """What changes most, and its remedy."""
        if not self._changes:
            return (
                "Its arrays keep their shapes. Unless its cache keeps being cleared, what changes "
                "is a static field of an argument, or a value that it closes over. Build that "
                "once, or pass it as an array."
            )
        # A number is the cause only if nothing else is: most are passed as data.
        name, kind = what = max(self._changes, key=lambda x: (x[1] != "number", self._changes[x]))
        before, after = self._examples[what]
        return f"`{name}` keeps changing, lately from {before} to {after}. {_REMEDIES[kind]}"


def _describe(arguments: dict[str, Any]) -> dict[tuple[str, str], str]:
    """A text for each thing that may change, by its name and the kind of its remedy."""
    texts = {}
    for name, tree in arguments.items():
        leaves = jax.tree.leaves_with_path(tree)
        texts[name, "tree"] = f"{len(leaves)} leaves"
        for path, leaf in leaves:
            if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
                texts[name + jax.tree_util.keystr(path), "shape"] = type_name(leaf)
            elif type(leaf) is int:  # Such as a loop's length.
                texts[name + jax.tree_util.keystr(path), "number"] = repr(leaf)
    return texts


def _shown(value: Any) -> str:
    if is_plain(value) or (type(value) is tuple and all(map(is_plain, value))):
        return repr(value)[:80]
    return f"a {type(value).__name__} with hash {hash(value):#x}"
