"""The user's optimizer, as a pure function of a list of trained arrays."""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from safetrain._jax.jaxprs import all_equations
from safetrain._training.carried import all_finite, in_space, like
from safetrain._training.loss import ascent, traced_once
from safetrain._training.selection import is_inexact
from safetrain.errors import InvalidArgumentError

# Optimizers do not declare the keywords that they need, and some refuse any others. So all are
# offered, and those that are refused are withdrawn.
_FUNCTIONS = ("value_fn", "obj_fn", "grad_fn")
_KEYWORDS: tuple[str, ...] = ("value", "grad", *_FUNCTIONS)

ValueFn = Callable[[list[Any]], Any]


class Optimizer:
    """An Optax optimizer for trained arrays with the structure `tree`.

    Attributes:
        trace: Its update on a stand-in loss, once `examine` has run.
    """

    def __init__(self, tx: Any, tree: Any) -> None:
        self._tx, self._tree = tx, tree
        self.trace: Any = None

    def init(self, trainable: list[Any]) -> Any:
        return self._tx.init(self._tree.unflatten(trainable))

    def examine(self, trainable: list[Any], state: Any) -> Any:
        """Find the keywords that it takes. Returns `state` in the form that it has after a step."""
        loss, self._keywords = jax.ShapeDtypeStruct((), jnp.result_type(float)), _KEYWORDS
        while True:
            self._loss_calls: list[None] = []
            update = functools.partial(_update, self._tx, self._tree, self._keywords)
            stand_in = functools.partial(_stand_in_loss, self._loss_calls)
            self._on_stand_in = traced_once(functools.partial(update, value_fn=stand_in), "tx")
            try:
                arguments = trainable, loss, state, trainable
                self.trace, (_, after) = _trace_on_leaves(self._on_stand_in, *arguments)
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
                raise InvalidArgumentError(
                    "tx cannot be compiled: a schedule or mask in it needs concrete values. Write "
                    "it with jnp.where, or use a built-in schedule."
                ) from error
            except Exception as error:
                if not (refused := _refused(error, self._keywords)):
                    raise
                self._keywords = tuple(name for name in self._keywords if name not in refused)
            else:
                return _in_form_of(after, state)

    def step(
        self, grads: list[Any], loss: Any, state: Any, trainable: list[Any], value_fn: ValueFn
    ) -> tuple[list[Any], Any]:
        """The next trained arrays, and the next state."""
        update = self._on_stand_in
        if self._loss_calls:  # As a line search does. Otherwise the stand-in made no difference.
            real = functools.partial(
                _update, self._tx, self._tree, self._keywords, value_fn=value_fn
            )
            update = traced_once(real, "tx")
        trainable, new_state = update(grads, loss, state, trainable)
        return trainable, like(new_state, state, "The optimizer's state")

    def absorbs_nans(self, trainable: list[Any], state: Any) -> bool:
        """Whether it deals with a NaN gradient itself, and so should be given one."""
        guards = optax.ApplyIfFiniteState, optax.ZeroNansState
        parts = jax.tree.leaves(state, lambda node: isinstance(node, guards))
        if any(isinstance(part, guards) for part in parts):
            return True
        if not any(map(_tests_finiteness, all_equations(self.trace))):
            return False

        # The test may be a schedule's, or part of some formula. Only trying it tells.
        def stays_finite(trainable: list[Any], state: Any) -> Any:
            nans = [jnp.full_like(x, jnp.nan) for x in trainable]
            after = self._on_stand_in(nans, jnp.zeros((), float), state, trainable)
            pairs = zip(jax.tree.leaves((trainable, state)), jax.tree.leaves(after), strict=True)
            floats = [(in_space(old), in_space(new)) for old, new in pairs if is_inexact(old)]
            return all_finite([jnp.where(jnp.isfinite(old), new, 0) for old, new in floats])

        with jax.debug_nans(False):
            return bool(traced_once(stays_finite, "tx")(trainable, state))


def _trace_on_leaves(fn: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """The jaxpr and the shapes of `fn(*args)`. JAX would keep the static fields of either tree."""
    (leaves, in_tree), out_trees = jax.tree.flatten(args), []

    def flat(leaves: list[Any]) -> list[Any]:
        results, out_tree = jax.tree.flatten(fn(*in_tree.unflatten(leaves)))
        out_trees.append(out_tree)
        return results

    jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(leaves)
    return jaxpr, out_trees.pop().unflatten(shapes)


def _update(
    tx: Any,
    tree: Any,
    keywords: tuple[str, ...],
    grads: list[Any],
    loss: Any,
    state: Any,
    trainable: list[Any],
    *,
    value_fn: ValueFn,
) -> tuple[list[Any], Any]:
    params, gradient = tree.unflatten(trainable), tree.unflatten(grads)
    if isinstance(params, optax.LookaheadParams):
        gradient = gradient.fast

    # A line search refuses any keyword that its `value_fn` does not name.
    def value(params: Any, obj_fn: Any = None, grad_fn: Any = None) -> Any:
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


def _stand_in_loss(calls: list[None], trainable: list[Any]) -> Any:
    calls.append(None)
    return jnp.asarray(sum(jnp.abs(x).astype(float).sum() for x in trainable))


def _refused(error: Exception, offered: tuple[str, ...]) -> set[str]:
    """The keywords that `error` is a refusal of. For a fault in the optimizer, there are none."""
    if not isinstance(error, TypeError | ValueError | AssertionError):
        return set()
    text = str(error).partition("Did you mean")[0]  # Python goes on to name one that is taken.
    refused = {name for name in offered if repr(name) in text}
    if "<class 'function'>" in text:  # JAX's complaint, if the update is itself jitted.
        refused.update(set(offered).intersection(_FUNCTIONS))
    # A function that has a parameter of that name wants it, and would act otherwise without it.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith(("jax.", "safetrain.")):
            refused.difference_update(inspect.getargs(frame.f_code).args)
    return refused


def _in_form_of(after: Any, state: Any) -> Any:
    """`state` with the tree and types of `after`. New leaves start at zero."""
    before = dict(jax.tree.leaves_with_path(state))

    def start(path: Any, target: Any) -> Any:
        old = before.get(path, 0)
        if (jnp.shape(old), jax.typeof(old).dtype) == (target.shape, target.dtype):
            return old
        return jnp.broadcast_to(jnp.asarray(old).astype(target.dtype), target.shape)

    return jax.tree.map_with_path(start, after)


def _tests_finiteness(eqn: Any) -> bool:
    is_nan = eqn.primitive.name in ("ne", "eq") and eqn.invars[0] is eqn.invars[1]
    return is_nan or eqn.primitive.name == "is_finite"
