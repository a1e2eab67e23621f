"""`safetrain.Repeat`."""

from collections.abc import Callable

import flax.core
import flax.linen as nn
import jax

from safetrain._layers.loop import RepeatBase, check_options, run_layers
from safetrain._layers.stacking import LinenNaming
from safetrain._support import bind_method
from safetrain._types import Args, Function, Kwargs, PyTree
from safetrain.errors import InvalidArgumentError


class Repeat(RepeatBase, nn.Module):
    """`n` independently initialised copies of `block`, applied in turn by one compiled loop.

    Calling it calls `block(carry, *args, **kwargs)` for each layer, with the last result as the
    next carry. The variables are the block's, under `"block"`, each with a leading axis of `n`.

    Attributes:
        block: A module that returns what it carries, with the same shapes and dtypes.
        n: The number of layers.
        remat: True to recompute each layer's activations in the backward pass, or one of
            `jax.checkpoint_policies` to choose which to keep.
        return_layers: Return `(result, every layer's result, stacked)`.
        axis_name: What sharding annotations call the new leading axis.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, safetrain
        >>> deep = safetrain.Repeat(nn.Dense(4), 12)
        >>> deep.init(jax.random.key(0), jnp.ones(4))["params"]["block"]["kernel"].shape
        (12, 4, 4)
    """

    block: nn.Module
    n: int
    remat: bool | Callable[..., bool] = False
    return_layers: bool = False
    axis_name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.block, nn.Module):
            raise InvalidArgumentError(
                f"block must be a Linen module instance, but is {self.block!r}. Pass Block(...), "
                "or use safetrain.nnx.Repeat for NNX."
            )
        check_options(self.n, self.remat)
        super().__post_init__()

    # Linen names, intercepts and captures only the methods that a module's own class holds.
    __call__, inverse = RepeatBase.__call__, RepeatBase.inverse
    in_order, in_reverse = RepeatBase.in_order, RepeatBase.in_reverse

    @nn.nowrap
    def _run(self, method: str | Function, reverse: bool, args: Args, kwargs: Kwargs) -> PyTree:
        scope = self.scope
        if scope is None:
            raise InvalidArgumentError("Repeat is not bound. Call it through `init` or `apply`.")
        # What an earlier call sowed is stacked too, so each layer appends to its own slice.
        own = {name: tree["block"] for name, tree in scope.variables().items() if "block" in tree}
        keys = {name: jax.random.split(self.make_rng(name), self.n) for name in scope.rngs}
        block, mutable, flags = self.block.unbind()[0], scope.mutable, dict(scope.flags)

        def layer(state: PyTree, shared: None, args: Args, kwargs: Kwargs) -> PyTree:
            def call(scope: flax.core.Scope) -> PyTree:
                return bind_method(block.copy(parent=scope), method)(*args, **kwargs)

            variables, rngs = state
            result = flax.core.apply(call, mutable=mutable, flags=flags)(variables, rngs=rngs)
            result, changes = (result, {}) if mutable is False else result
            return result, changes, None

        naming = LinenNaming(self.axis_name)
        stacked = naming.remove_axis(own), keys
        result, changes, _ = run_layers(self, layer, stacked, (args, kwargs), reverse)
        for name, tree in naming.add_axis(changes).items():
            if tree:
                scope.put_variable(name, "block", tree)
        return result
