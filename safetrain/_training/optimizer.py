"""The user's optimizer, as a pure function of a list of trained arrays."""

import functools
import inspect
import traceback
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import JaxprEqn
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from safetrain._jax import errors
from safetrain._jax.jaxprs import AnyJaxpr, all_equations
from safetrain._support import is_inexact
from safetrain._training.carried import all_finite, cast_to_carry_types, in_space
from safetrain._training.loss import ascent, traced_once
from safetrain._types import Function, OptaxOptimizer, PyTree
from safetrain.errors import InvalidArgumentError

# Optimizers do not declare the keywords that they need, and some refuse any others. So all are
# offered, and those that are refused are withdrawn.
_FUNCTIONS = ("value_fn", "obj_fn", "grad_fn")
_KEYWORDS: tuple[str, ...] = ("value", "grad", *_FUNCTIONS)

ValueFn = Callable[[list[jax.Array]], jax.Array]
"""The loss of the current step, as a function of the trained arrays."""


class TracedOptimizer:
    """The user's `tx`, with the keywords that its `update` has been found to take.

    Args:
        tree: The structure in which `tx` sees the trained arrays.
        trainable: The trained arrays. Only their types matter, as with `state`.

    Attributes:
        trace: The update, traced with a stand-in for the loss.
    """

    def __init__(
        self, tx: OptaxOptimizer, tree: PyTreeDef, trainable: list[jax.Array], state: PyTree
    ) -> None:
        loss, keywords = jax.ShapeDtypeStruct((), jnp.result_type(float)), _KEYWORDS
        while True:
            self._loss_calls: list[None] = []
            self._update = functools.partial(_update, tx, tree, keywords)
            stand_in = functools.partial(_stand_in_loss, self._loss_calls)
            self._on_stand_in = self._traced_with(stand_in)
            try:
                arguments = trainable, loss, state, trainable
                self.trace, (_, self._state_types) = _trace_on_leaves(self._on_stand_in, *arguments)
                return
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
                raise InvalidArgumentError(
                    "tx cannot be compiled: a schedule or mask in it needs concrete values. Write "
                    "it with jnp.where, or use a built-in schedule."
                ) from error
            except (TypeError, ValueError, AssertionError) as error:
                if not (refused := _refused(error, keywords)):
                    raise
                keywords = tuple(name for name in keywords if name not in refused)

    def _traced_with(self, value_fn: ValueFn) -> Function:
        return traced_once(functools.partial(self._update, value_fn=value_fn), "tx")

    def as_after_a_step(self, state: PyTree) -> PyTree:
        """`state` with the tree and types that an update returns. New leaves start at zero."""
        before = dict(jax.tree.leaves_with_path(state))

        def start(path: jax.tree_util.KeyPath, target: jax.ShapeDtypeStruct) -> ArrayLike:
            old = before.get(path, 0)
            if (jnp.shape(old), jax.typeof(old).dtype) == (target.shape, target.dtype):
                return old
            return jnp.broadcast_to(jnp.asarray(old).astype(target.dtype), target.shape)

        return jax.tree.map_with_path(start, self._state_types)

    def step(
        self,
        grads: list[jax.Array],
        loss: jax.Array,
        state: PyTree,
        trainable: list[jax.Array],
        value_fn: ValueFn,
    ) -> tuple[list[jax.Array], PyTree]:
        """The next trained arrays, and the next state."""
        # The stand-in makes a difference only to an update that calls it, as a line search does.
        update = self._traced_with(value_fn) if self._loss_calls else self._on_stand_in
        trainable, new_state = update(grads, loss, state, trainable)
        return trainable, cast_to_carry_types(new_state, state, "The optimizer's state")

    def absorbs_nans(self, trainable: list[jax.Array], state: PyTree) -> bool:
        """Whether `tx` deals with a NaN gradient itself, and so should be given one."""
        guards = optax.ApplyIfFiniteState, optax.ZeroNansState
        parts = jax.tree.leaves(state, lambda node: isinstance(node, guards))
        if any(isinstance(part, guards) for part in parts):
            return True
        if not any(map(_tests_finiteness, all_equations(self.trace))):
            return False

        # A test for NaN may also belong to a schedule or a formula, so try the update on NaNs.
        def stays_finite(trainable: list[jax.Array], state: PyTree) -> jax.Array:
            nans = [jnp.full_like(x, jnp.nan) for x in trainable]
            after = self._on_stand_in(nans, jnp.zeros((), float), state, trainable)
            pairs = zip(jax.tree.leaves((trainable, state)), jax.tree.leaves(after), strict=True)
            floats = [(in_space(old), in_space(new)) for old, new in pairs if is_inexact(old)]
            return all_finite([jnp.where(jnp.isfinite(old), new, 0) for old, new in floats])

        with jax.debug_nans(False):
            return bool(traced_once(stays_finite, "tx")(trainable, state))


def _trace_on_leaves(fn: Function, *args: PyTree) -> tuple[AnyJaxpr, PyTree]:
    """The jaxpr and the shapes of `fn(*args)`. JAX would keep the static fields of either tree."""
    (leaves, in_tree), out_trees = jax.tree.flatten(args), []

    def flat(leaves: list[jax.Array]) -> list[jax.Array]:
        results, out_tree = jax.tree.flatten(fn(*in_tree.unflatten(leaves)))
        out_trees.append(out_tree)
        return results

    jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(leaves)
    return jaxpr, out_trees.pop().unflatten(shapes)


def _update(
    tx: OptaxOptimizer,
    tree: PyTreeDef,
    keywords: tuple[str, ...],
    grads: list[jax.Array],
    loss: jax.Array,
    state: PyTree,
    trainable: list[jax.Array],
    *,
    value_fn: ValueFn,
) -> tuple[list[jax.Array], PyTree]:
    params, gradient = tree.unflatten(trainable), tree.unflatten(grads)
    if isinstance(params, optax.LookaheadParams):
        gradient = gradient.fast

    # A line search refuses any keyword that its `value_fn` does not name.
    def value(params: PyTree, obj_fn: object = None, grad_fn: object = None) -> jax.Array:
        return value_fn(jax.tree.leaves(params))

    offered = {
        "value": loss,
        "grad": gradient,
        "value_fn": value,
        "obj_fn": value,
        "grad_fn": lambda params, step: ascent(jax.grad(value)(params)),
    }
    updates, state = tx.update(gradient, state, params, **{n: offered[n] for n in keywords})
    return jax.tree.leaves(optax.apply_updates(params, updates)), state


def _stand_in_loss(calls: list[None], trainable: list[jax.Array]) -> jax.Array:
    calls.append(None)
    return jnp.asarray(sum(jnp.abs(x).astype(float).sum() for x in trainable))


def _refused(error: Exception, offered: tuple[str, ...]) -> set[str]:
    """The keywords that `error` is a refusal of. For a fault in the optimizer, there are none."""
    refused = errors.keywords_named_by(error, offered)
    if errors.is_about_a_function_as_argument(error):  # The update is itself jitted.
        refused.update(set(offered).intersection(_FUNCTIONS))
    # A function that has a parameter of that name wants it, and would act otherwise without it.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith(("jax.", "safetrain.")):
            refused.difference_update(inspect.getargs(frame.f_code).args)
    return refused


def _tests_finiteness(eqn: JaxprEqn) -> bool:
    is_nan = eqn.primitive.name in ("ne", "eq") and eqn.invars[0] is eqn.invars[1]
    return is_nan or eqn.primitive.name == "is_finite"
