"""One optimizer step, as a pure function of arrays."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from safetrain._jax.jaxprs import all_equations
from safetrain._training.model import Model
from safetrain.errors import InvalidArgumentError

# Optimizers do not declare the keywords they need, and some refuse any others.
_EXTRAS = (("value", "grad", "value_fn"), ("obj_fn",), ("grad_fn",), ("value",), ())


class Carry(NamedTuple):
    """All that changes from step to step, and the key that each step's own is derived from."""

    trainable: Any
    rest: Any
    opt_state: Any
    step: Any
    key_data: Any


Window = list[Any]
"""The batches of one optimizer step. Each item stacks batches of one shape on a leading axis."""


def check_functions(loss_fn: Any, tx: Any) -> None:
    if not callable(loss_fn):
        raise InvalidArgumentError(
            f"loss_fn is a {type(loss_fn).__name__}. Pass a function of (params, batch)."
        )
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise InvalidArgumentError(
            f"tx is a {type(tx).__name__}, without `init` and `update`. Pass an optimizer, such "
            "as optax.adam(1e-3)."
        )


class Objective:
    """The user's loss and optimizer, for one model."""

    def __init__(self, loss_fn: Callable[..., Any], tx: Any, model: Model) -> None:
        self.loss_fn, self._tx, self.model = loss_fn, tx, model
        self._keywords = _keywords(loss_fn)
        self._extras: tuple[str, ...] | None = None
        self._guards_itself = False  # It tests for NaNs, as `apply_if_finite` and `zero_nans` do.

    def init(self, trainable: Any) -> Any:
        """The optimizer's state, with the tree and types that it has after a step."""
        state = self._tx.init(trainable)
        after = self._probe(trainable, state)
        before = dict(jax.tree.leaves_with_path(state))

        def start(path: Any, target: Any) -> Any:
            old = before.get(path, 0)
            if (jnp.shape(old), jax.typeof(old).dtype) == (target.shape, target.dtype):
                return old
            return jnp.broadcast_to(jnp.asarray(old).astype(target.dtype), target.shape)

        return jax.tree.map_with_path(start, after)

    def _probe(self, trainable: Any, state: Any) -> Any:
        """Find the keywords that the optimizer takes, by tracing it on a stand-in loss."""

        def stand_in(params: Any) -> Any:
            total = sum(jnp.abs(x).astype(float).sum() for x in jax.tree.leaves(params))
            return jnp.asarray(total)

        def update(trainable: Any, state: Any) -> Any:
            return self._update(trainable, stand_in(trainable), state, trainable, stand_in)[1]

        errors = []
        for self._extras in _EXTRAS:
            try:
                trace = jax.make_jaxpr(functools.partial(update), return_shape=True)
                jaxpr, after = trace(trainable, state)
            except Exception as error:
                errors.append(error)
            else:
                errors.clear()
                self._guards_itself = any(map(_tests_finiteness, all_equations(jaxpr)))
                return after
        # An optimizer that refuses a keyword says less about the real fault than one that ran.
        errors.sort(key=lambda error: "keyword" in str(error))
        del errors[1:]
        if isinstance(errors[0], jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            raise InvalidArgumentError(
                "tx cannot be compiled: a schedule or mask in it needs concrete values. Write it "
                "with jnp.where, or use a built-in schedule."
            ) from errors.pop()
        raise errors.pop()

    def _update(self, grads: Any, loss: Any, state: Any, params: Any, value_fn: Any) -> Any:
        if isinstance(params, optax.LookaheadParams):
            grads = grads.fast
        offered = {
            "value": loss,
            "grad": grads,
            "value_fn": value_fn,
            "obj_fn": value_fn,
            "grad_fn": lambda params, step: _gradient(jax.grad(value_fn)(params)),
        }
        return self._tx.update(grads, state, params, **{n: offered[n] for n in self._extras or ()})

    def step(
        self, carry: Carry, window: Window, ok: Any = None, branch: bool = True
    ) -> tuple[Carry, Any, Any]:
        """The next carry, the window's metrics, and whether the step was taken.

        Given `ok`, the step is taken only if that is true and the loss and gradients are finite.
        Without `branch`, it is computed either way, and then kept or not.
        """
        if self._extras is None:
            self._probe(carry.trainable, carry.opt_state)
        key = _step_key(carry, 0)

        def with_gradient(rest: Any, batch: Any, key: Any) -> Any:
            run = jax.grad(self._loss, has_aux=True)
            grads, (rest, metrics) = run(carry.trainable, rest, batch, key, True)
            return rest, (metrics, _gradient(grads))

        def value_fn(trainable: Any) -> Any:
            def value(rest: Any, batch: Any, key: Any) -> Any:
                loss, (rest, _) = self._loss(trainable, rest, batch, key, True)
                return rest, loss

            return _mean_over(window, value, carry.rest, key)[1]

        rest, (metrics, grads) = _mean_over(window, with_gradient, carry.rest, key)
        loss = metrics["loss"]

        def advance(carry: Carry) -> Carry:
            updates, state = self._update(grads, loss, carry.opt_state, carry.trainable, value_fn)
            trainable = optax.apply_updates(carry.trainable, updates)
            state = _like(state, carry.opt_state, "The optimizer's state")
            return Carry(trainable, rest, state, carry.step + 1, carry.key_data)

        if ok is None:
            return advance(carry), metrics, True
        ok &= all_finite(loss if self._guards_itself else (loss, grads))
        if not branch:
            kept = jax.tree.map(functools.partial(jax.lax.select, ok), advance(carry), carry)
            return kept, metrics, ok
        # The CPU runs a branch in place when the other is the identity, but copies what it selects.
        return jax.lax.cond(ok, advance, lambda carry: carry, carry), metrics, ok

    def evaluate(self, carry: Carry, window: Window, index: Any) -> dict[str, Any]:
        """The metrics of validation window `index`. Its key is the same in every epoch."""

        def metrics(rest: Any, batch: Any, key: Any) -> Any:
            return rest, self._loss(carry.trainable, rest, batch, key, False)[1][1]

        return _mean_over(window, metrics, carry.rest, _step_key(carry._replace(step=index), 1))[1]

    def _loss(self, trainable: Any, rest: Any, batch: Any, key: Any, train: bool) -> Any:
        model = self.model
        params, state = model.join(trainable, rest)
        if model.is_nnx and not train:
            params.eval()
        offered = {"key": key, "state": state, "train": train}
        result = self.loss_fn(params, batch, **{name: offered[name] for name in self._keywords})
        loss, *others = result if isinstance(result, tuple) and result else (result,)
        _check_loss(loss)
        if model.has_state:
            if not others:
                raise InvalidArgumentError(
                    "model_state was given, so loss_fn(params, batch, state) must return "
                    "(loss, new_state) or (loss, new_state, metrics). It returned the loss alone."
                )
            state = others.pop(0)
            if train:
                rest = rest[0], _like(state, rest[1], "model_state")
        elif model.is_nnx and train:
            # What the model sowed during this call has no place in the carried state.
            now = dict(jax.tree.leaves_with_path(nnx.state(params)))
            rest = _like(jax.tree.map_with_path(now.get, rest), rest, "The module's state")
        return loss, (rest, _metrics(loss, others))


def _keywords(loss_fn: Callable[..., Any]) -> list[str]:
    """Which of `key`, `state` and `train` the loss asks for. `key=my_key` keeps its own."""
    try:
        parameters = list(inspect.signature(loss_fn).parameters.values())[2:]
    except (TypeError, ValueError):
        return []
    return [
        p.name
        for p in parameters
        if p.name == "train"
        or (p.name in ("key", "state") and (p.default is p.empty or p.default is None))
    ]


def _step_key(carry: Carry, stream: int) -> jax.Array:
    key = jax.random.wrap_key_data(carry.key_data)
    return jax.random.fold_in(jax.random.fold_in(key, stream), carry.step)


def _gradient(grads: Any) -> Any:
    """For a complex parameter, JAX's gradient is the conjugate of the direction of ascent."""
    return jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grads)


def _mean_over(window: Window, fn: Callable[..., Any], rest: Any, key: Any) -> tuple[Any, Any]:
    """Thread `rest` through `fn` for each batch, and average its values over the examples."""
    shapes = [jax.tree.leaves(group)[0].shape[:2] for group in window]
    if len(window) == 1 and shapes[0][0] == 1:
        return fn(rest, jax.tree.map(lambda x: x[0], window[0]), key)
    examples = sum(count * size for count, size in shapes)
    first = jax.tree.map(lambda x: x[0], window[0])
    types = jax.eval_shape(fn, rest, first, key)[1]
    with jax.numpy_dtype_promotion("standard"):
        total = jax.tree.map(
            lambda t: jnp.zeros(t.shape, jnp.promote_types(t.dtype, jnp.float32)), types
        )

    def add(weight: float, carried: Any, inputs: Any) -> Any:
        rest, values = fn(carried[0], *inputs)
        total = jax.tree.map(lambda t, v: t + weight * v.astype(t.dtype), carried[1], values)
        return (rest, total), None

    for i, (group, (count, size)) in enumerate(zip(window, shapes, strict=True)):
        keys = jax.random.split(jax.random.fold_in(key, i), count)
        body = functools.partial(add, size / examples)
        rest, total = jax.lax.scan(body, (rest, total), (group, keys))[0]
    return rest, jax.tree.map(lambda value, t: value.astype(t.dtype), total, types)


def _check_loss(loss: Any) -> None:
    is_number = isinstance(loss, jax.Array | float)
    if not is_number or jnp.ndim(loss) or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        got = f"shape {jnp.shape(loss)}, {jnp.result_type(loss)}" if is_number else repr(type(loss))
        raise InvalidArgumentError(
            f"loss_fn must return a real scalar loss, but returned {got}. Average over the "
            "batch, for example with jnp.mean."
        )


def _metrics(loss: Any, others: list[Any]) -> dict[str, Any]:
    metrics = others[0] if others else {}
    if len(others) > 1 or not isinstance(metrics, dict) or "loss" in metrics:
        raise InvalidArgumentError(
            "What loss_fn returns beside the loss must be one dict of metrics, without the name "
            "'loss', such as (loss, {'accuracy': a}). To carry state, pass model_state."
        )
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): jnp.asarray(x).astype(float).mean()
        for path, x in jax.tree.leaves_with_path({"loss": loss, **metrics})
    }


def _like(new: Any, old: Any, what: str) -> Any:
    """`new` with the types of `old`, since a compiled step must return what it takes."""
    shapes = [[jnp.shape(x) for x in jax.tree.leaves(tree)] for tree in (old, new)]
    paths = [[path for path, _ in jax.tree.leaves_with_path(tree)] for tree in (old, new)]
    if shapes[0] != shapes[1] or paths[0] != paths[1]:
        raise InvalidArgumentError(
            f"{what} must keep its tree and shapes, but went from {jax.tree.map(jnp.shape, old)} "
            f"to {jax.tree.map(jnp.shape, new)}. Start from the form that a step returns."
        )

    def cast(x: Any, like: Any) -> Any:
        before, after = jax.typeof(like), jax.typeof(x)
        if (after.dtype, after.weak_type) == (before.dtype, False):
            return x
        if jnp.issubdtype(after.dtype, jnp.inexact) and not jnp.issubdtype(
            before.dtype, jnp.inexact
        ):
            raise InvalidArgumentError(
                f"{what} has a leaf that went from {before.dtype} to {after.dtype}. Start it as "
                "a float, such as 0.0."
            )
        return jax.lax.convert_element_type(x, before.dtype)

    leaves, structure = jax.tree.flatten(old)
    return structure.unflatten(map(cast, jax.tree.leaves(new), leaves))


def _tests_finiteness(eqn: Any) -> bool:
    is_nan = eqn.primitive.name == "ne" and eqn.invars[0] is eqn.invars[1]
    return is_nan or eqn.primitive.name == "is_finite"


def all_finite(tree: Any) -> jax.Array:
    """Whether each float array in `tree` has a finite sum, which is the cheapest test to run."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    sums = [x.sum(dtype=jnp.float32 if x.dtype.itemsize < 4 else x.dtype) for x in floats]
    return jnp.all(jnp.array([jnp.isfinite(total) for total in sums], bool))
