"""`safetrain.TrainState`."""

from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax.training import train_state

from safetrain._compile.snapshot import snapshot
from safetrain._optimizers.initial_state import settled, unshared
from safetrain._optimizers.parts import Made


class _ByValue:
    """A function that equals any other with the same code and surroundings."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__wrapped__, self._key = fn, snapshot(fn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def snapshot_key(self) -> Hashable:
        return self._key

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _ByValue):
            return self._key == other._key
        return self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> Any:
        return _ByValue, (self.__wrapped__,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def _by_value(fn: Any) -> Any:
    return _ByValue(fn) if callable(fn) and not isinstance(fn, _ByValue | Made) else fn


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, which a rebuilt equal model and optimizer do not make recompile.

    The state that `create` returns is also safe to donate.
    """

    @classmethod
    def create(cls, *, apply_fn: Any, params: Any, tx: Any, **kwargs: Any) -> Self:
        """A state at step 0, with `opt_state` initialised from `params`."""
        if isinstance(tx, optax.GradientTransformation):
            tx = type(tx)(*map(_by_value, tx))
        state = super().create(apply_fn=_by_value(apply_fn), params=params, tx=tx, **kwargs)
        step, opt_state = settled((jnp.zeros((), jnp.int32), state.opt_state), params)
        taken: set[Any] = set()
        return jax.tree.map(
            lambda leaf: unshared(leaf, taken) if isinstance(leaf, jax.Array) else leaf,
            state.replace(step=step, opt_state=opt_state),
        )
