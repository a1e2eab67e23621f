"""`safetrain.Sequential`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn

from safetrain._types import Function, PyTree
from safetrain.errors import InvalidArgumentError


def _ties(sequential: nn.Sequential) -> tuple[int, ...]:
    """Each use of a module among the layers, at any depth, as the number of its first use."""
    numbers: dict[object, int] = {}
    uses = []
    pending: list[object] = [sequential.layers]
    while pending:
        node = pending.pop()
        if isinstance(node, nn.Module):
            # Linen ties modules by this id, which survives binding, cloning and pickling.
            is_new = node._id not in numbers
            uses.append(numbers.setdefault(node._id, len(numbers)))
            if is_new:
                fields = [f for f in dataclasses.fields(node) if f.init and f.name != "parent"]
                pending += (getattr(node, field.name) for field in fields)
        elif isinstance(node, Mapping):
            pending += (node[key] for key in sorted(node, key=str))
        elif isinstance(node, tuple | list):
            pending += node
    return tuple(uses)


def _compare_ties_too(kind: type) -> None:
    """Extend the `==` that Linen writes for each module class, which compares only fields."""
    same_fields: Callable[..., bool] = kind.__eq__

    def __eq__(self: nn.Sequential, other: nn.Sequential) -> bool:
        verdict = same_fields(self, other)
        return _ties(self) == _ties(other) if verdict is True else verdict

    setattr(kind, "__eq__", __eq__)  # noqa: B010


class Sequential(nn.Sequential):
    """`flax.linen.Sequential`, hashable and equal by value even when it is given a list.

    A layer's tuple result is spread over the next layer's arguments, and a dict over its keywords.
    A module that is used twice shares its parameters, so `[a, a]` does not equal `[a, b]`.

    Attributes:
        layers: The modules and functions to apply, in order.

    Examples:
        >>> import flax.linen as nn, safetrain
        >>> make = lambda: safetrain.Sequential([nn.Dense(2), nn.relu])
        >>> make() == make()
        True
    """

    layers: Sequence[Function]

    def __init_subclass__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init_subclass__(*args, **kwargs)
        _compare_ties_too(cls)

    def __post_init__(self) -> None:
        if type(self.layers) is not tuple:
            if not isinstance(self.layers, Sequence):
                raise InvalidArgumentError(
                    f"'layers' must be a sequence, but is a {type(self.layers).__name__}. "
                    "Pass a list of layers."
                )
            object.__setattr__(self, "layers", tuple(self.layers))
        if not self.layers:
            raise InvalidArgumentError("layers is empty: there is no layer at index 0. Add one.")
        for index, layer in enumerate(self.layers):
            if not callable(layer):
                raise InvalidArgumentError(
                    f"layers[{index}] is not callable: it is a {type(layer).__name__}. The layer "
                    f"at index {index} must be a function, or a module with `__call__`."
                )
        nn.Module.__post_init__(self)

    @nn.nowrap
    def setup(self) -> None:
        # Linen has just bound `layers` to this module. Kept here, they are freed with the module.
        object.__setattr__(self, "_bound", self.layers)

    @nn.compact
    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        for layer in self._bound:
            result = layer(*args, **kwargs)
            if isinstance(result, dict):
                args, kwargs = (), result
            else:
                args, kwargs = result if isinstance(result, tuple) else (result,), {}
        return result


_compare_ties_too(Sequential)
