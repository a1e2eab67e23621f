"""`safetrain.Repeat`."""

import functools
from collections.abc import Callable
from typing import Any

import flax.core
import flax.linen as nn
import jax

from safetrain._layers.loop import check_options, run_layers
from safetrain.errors import InvalidArgumentError


class Repeat(nn.Module):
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", False, args, kwargs)

    def in_order(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the block's `method`, a name or a function, from the first layer to the last."""
        return self._run(method, False, args, kwargs)

    def in_reverse(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the block's `method`, a name or a function, from the last layer to the first."""
        return self._run(method, True, args, kwargs)

    def inverse(self, *args: Any, **kwargs: Any) -> Any:
        """Short for `in_reverse("inverse", ...)`."""
        return self._run("inverse", True, args, kwargs)

    @nn.nowrap
    def _run(self, method: Any, reverse: bool, args: Any, kwargs: Any) -> Any:
        scope = self.scope
        if scope is None:
            raise InvalidArgumentError("Repeat is not bound. Call it through `init` or `apply`.")
        own = {name: tree["block"] for name, tree in scope.variables().items() if "block" in tree}
        # What an earlier call sowed is stacked too, so each layer appends to its own slice.
        naming = {nn.PARTITION_NAME: self.axis_name}
        keys = {name: jax.random.split(self.make_rng(name), self.n) for name in scope.rngs}
        method = getattr(method, "__func__", method)
        layer = functools.partial(
            _apply,
            self.block.unbind()[0],
            method=method,
            mutable=scope.mutable,
            flags=dict(scope.flags),
        )
        result, changes, _ = run_layers(
            layer,
            (nn.meta.remove_axis(own, 0, naming), keys),
            args,
            kwargs,
            n=self.n,
            remat=self.remat,
            reverse=reverse,
            return_layers=self.return_layers,
        )
        for name, tree in nn.meta.add_axis(changes, 0, naming).items():
            if tree:
                scope.put_variable(name, "block", tree)
        return result


def _apply(
    block: nn.Module,
    state: Any,
    shared: None,
    args: Any,
    kwargs: Any,
    *,
    method: Any,
    mutable: Any,
    flags: Any,
) -> tuple[Any, Any, None]:
    def call(scope: Any) -> Any:
        bound = block.copy(parent=scope)
        fn = getattr(bound, method) if isinstance(method, str) else functools.partial(method, bound)
        return fn(*args, **kwargs)

    variables, keys = state
    result = flax.core.apply(call, mutable=mutable, flags=flags)(variables, rngs=keys)
    result, changes = (result, {}) if mutable is False else result
    return result, changes, None
