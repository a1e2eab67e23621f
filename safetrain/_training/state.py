"""`safetrain.TrainState`."""

import dataclasses
import operator
from typing import Self

import jax
import jax.numpy as jnp
from flax.training import train_state

from safetrain._optimizers.initial_state import settled, unshared
from safetrain._types import Function, OptaxOptimizer, PyTree


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, whose first state is safe to donate and has the types of the next.

    Its `apply_fn` and `tx` compare as in Flax's. Under `safetrain.jit`, a state with a rebuilt
    model or optimizer is traced again, and compiles nothing.

    Examples:
        >>> import jax.numpy as jnp, safetrain
        >>> step = safetrain.jit(lambda s: s.apply_gradients(grads=s.params), donate_argnums=0)
        >>> tied = jnp.ones(())
        >>> state = safetrain.TrainState.create(
        ...     apply_fn=None, params=[tied, tied], tx=safetrain.optax.sgd(0.5)
        ... )
        >>> [float(x) for x in step(state).params]
        [0.5, 0.5]
    """

    @classmethod
    def create(
        cls, *, apply_fn: Function | None, params: PyTree, tx: OptaxOptimizer, **kwargs: object
    ) -> Self:
        """A state at step 0, with `opt_state` initialised from `params`.

        Each field is the very tree that was given, unless one of its buffers had to be copied.
        """
        state = super().create(apply_fn=apply_fn, params=params, tx=tx, **kwargs)
        step, opt_state = settled((jnp.zeros((), jnp.int32), state.opt_state), params)
        fields = {"step": step, "opt_state": opt_state}
        taken: set[int] = set()
        for field in dataclasses.fields(state):
            if field.init and field.metadata.get("pytree_node", True):
                value = fields.get(field.name, getattr(state, field.name))
                fields[field.name] = _without_shared_buffers(value, taken)
        return state.replace(**fields)


def _without_shared_buffers(tree: PyTree, taken: set[int]) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    own = [unshared(leaf, taken) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    return tree if all(map(operator.is_, own, leaves)) else structure.unflatten(own)


def _ByValue(fn: Function) -> Function:
    """Older pickles wrap `apply_fn` and `tx` in this name."""
    return fn
