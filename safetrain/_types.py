"""Names for the types that many signatures share. Importing this imports nothing of JAX."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

PyTree: TypeAlias = Any
"""Nested containers, modules and arrays. Python's types cannot describe a registered node."""

Function: TypeAlias = Callable[..., Any]
"""A callable whose signature is the user's or upstream's to choose."""

Args: TypeAlias = tuple[Any, ...]
"""The positional arguments of a call of a `Function`."""

Kwargs: TypeAlias = dict[str, Any]
"""The keyword arguments of a call of a `Function`."""


class OptaxOptimizer(Protocol):
    """An `optax.GradientTransformation`, or another object with its methods, such as `MultiSteps`.

    Optax ships no `py.typed`, so to a user's mypy its own classes would accept anything.
    """

    @property
    def init(self) -> Function: ...

    @property
    def update(self) -> Function: ...
