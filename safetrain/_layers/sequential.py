"""`safetrain.Sequential`."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn

from safetrain.errors import InvalidArgumentError


class Sequential(nn.Sequential):
    """`flax.linen.Sequential`, hashable and equal by value even when it is given a list.

    A layer's tuple result is spread over the next layer's arguments, and a dict over its keywords.

    Attributes:
        layers: The modules and functions to apply, in order.
    """

    layers: Sequence[Callable[..., Any]]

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
        # Linen has just bound `layers` to this module. They belong to it alone, and go with it.
        object.__setattr__(self, "_bound", self.layers)

    @nn.compact
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for layer in self._bound:
            result = layer(*args, **kwargs)
            if isinstance(result, dict):
                args, kwargs = (), result
            else:
                args, kwargs = result if isinstance(result, tuple) else (result,), {}
        return result
