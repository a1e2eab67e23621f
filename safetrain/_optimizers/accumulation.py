"""`MultiSteps`, with the inner optimizer run on the emitting step alone where that is faster."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from safetrain._compile.tracing import TracedCall
from safetrain._jax import jaxprs
from safetrain._optimizers.wrappers import library_function
from safetrain._types import Function, PyTree
from safetrain.errors import InvalidArgumentError


@library_function
def multi_steps(
    opt: optax.GradientTransformation,
    every_k: int | Function,
    use_grad_mean: bool,
    should_skip: Function | None,
    accumulator_dtype: DTypeLike,
) -> optax.GradientTransformationExtraArgs:
    """The transformation behind a `MultiSteps`. Pickles name this function."""
    upstream = optax.MultiSteps(opt, every_k, use_grad_mean, should_skip, accumulator_dtype)
    dtype = accumulator_dtype and jax.dtypes.canonicalize_dtype(accumulator_dtype)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, optax.MultiStepsState]:
        k = every_k(state.gradient_step) if callable(every_k) else every_k
        skip, skip_state = None, ()
        if should_skip is not None:
            skip, skip_state = should_skip(updates, state.gradient_step, params)
            _check_verdict(skip)

        def accumulate(grad: jax.Array, total: jax.Array) -> jax.Array:
            new = total + (grad - total) / (state.mini_step + 1) if use_grad_mean else total + grad
            return new if skip is None else jnp.where(skip, total, new)

        def inner_step(totals: PyTree, inner_state: PyTree) -> tuple[PyTree, PyTree]:
            grads = optax.tree.cast_like(totals, updates)
            final, new = upstream.inner_opt.update(grads, inner_state, params=params, **extra_args)
            return final, jax.tree.map(_cast_like, new, inner_state)

        emitting = state.mini_step == k - 1
        mini_step = optax.safe_increment(state.mini_step) % k
        if skip is not None:
            emitting &= ~skip
            mini_step = jnp.where(skip, state.mini_step, mini_step)
        totals = jax.tree.map(accumulate, updates, state.acc_grads)
        final, new_inner, totals = _emit_if(emitting, inner_step, totals, state.inner_opt_state)
        totals = optax.tree.cast(totals, dtype)
        gradient_step = state.gradient_step
        gradient_step = jnp.where(emitting, optax.safe_increment(gradient_step), gradient_step)
        return final, optax.MultiStepsState(mini_step, gradient_step, new_inner, totals, skip_state)

    return optax.GradientTransformationExtraArgs(upstream.init, update)


def _emit_if(
    emitting: jax.Array, inner_step: Function, totals: PyTree, inner_state: PyTree
) -> PyTree:
    """`(updates, inner_state, totals)`: by `inner_step` if `emitting`, else with zero updates."""
    step = TracedCall.of(inner_step, (totals, inner_state), hide_nodes=True)
    # A GPU's host would wait for the branch's condition, which takes longer than a cheap step.
    stalls = jax.default_backend() == "gpu" and _is_cheap(step) and _is_alike_everywhere(emitting)
    if stalls or _reshards(step, totals, inner_state):
        return _by_selection(step, emitting, totals, inner_state)
    return _by_branch(step, emitting, totals, inner_state)


def _is_cheap(step: TracedCall) -> bool:
    """Whether `step` has no product of matrices, loop or callback, and so costs little to run."""
    costly = *jaxprs.CONTROL_FLOW, jax.lax.dot_general_p
    return not step.jaxpr.effects and not any(
        eqn.primitive in costly or jaxprs.is_callback(eqn)
        for eqn in jaxprs.all_equations(step.jaxpr)
    )


def _reshards(step: TracedCall, totals: PyTree, inner_state: PyTree) -> bool:
    """Under an explicit mesh a sharding is part of a type, and both branches need the same."""
    before = [jax.typeof(x).sharding.spec for x in jax.tree.leaves((totals, inner_state))]
    after = [aval.sharding.spec for aval in jax.tree.leaves(_result_types(step))]
    return before != after and any(map(any, before + after))


def _result_types(step: TracedCall) -> PyTree:
    return step.out_tree.unflatten([var.aval for var in step.jaxpr.outvars])


def _is_alike_everywhere(flag: jax.Array) -> bool:
    """Under `shard_map`, a flag that varies between devices changes the type of what it selects."""
    return bool(jax.typeof(flag) == jax.typeof(jnp.zeros((), bool)))


def _by_selection(
    step: TracedCall, emitting: jax.Array, totals: PyTree, inner_state: PyTree
) -> PyTree:
    either: Function = functools.partial(jnp.where, emitting)

    def guarded(x: ArrayLike) -> ArrayLike:
        """A step that is thrown away must not send a NaN back into a gradient."""
        is_float = isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)
        return either(x, jax.lax.stop_gradient(x)) if is_float else x

    inputs = map(guarded, [*step.captured, *jax.tree.leaves((totals, inner_state))])
    final, state = step.out_tree.unflatten(jax.core.eval_jaxpr(step.jaxpr, (), *inputs))
    return (
        jax.tree.map(lambda x: either(x, jnp.zeros_like(x)), final),
        jax.tree.map(either, state, inner_state),
        jax.tree.map(lambda total: either(jnp.zeros_like(total), total), totals),
    )


def _by_branch(
    step: TracedCall, emitting: jax.Array, totals: PyTree, inner_state: PyTree
) -> PyTree:
    types = _result_types(step)[0]
    either: Function = functools.partial(jnp.where, emitting)
    if not _fits_in(types, totals):
        zeros = jax.tree.map(_zeros, types)
        final, state = jax.lax.cond(
            emitting, step.evaluate, lambda t, s: (zeros, s), totals, inner_state
        )
        return final, state, jax.tree.map(lambda total: either(0, total), totals)

    # The updates take the totals' place. With one branch the identity, XLA runs the other in
    # place; any other arrangement copies the whole state on every step.
    def emit(totals: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        final, state = step.evaluate(totals, state)
        return jax.tree.map(_cast_like, final, totals), state

    shared, state = jax.lax.cond(emitting, emit, lambda *same: same, totals, inner_state)
    final = jax.tree.map(lambda x, t: either(x, 0).astype(t.dtype), shared, types)
    return final, state, jax.tree.map(lambda x: either(0, x), shared)


def _zeros(aval: jax.core.ShapedArray) -> jax.Array:
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)


def _fits_in(types: PyTree, totals: PyTree) -> bool:
    """Whether arrays of `types` can be stored in `totals` without loss."""
    if jax.tree.structure(types) != jax.tree.structure(totals):
        return False
    pairs = zip(jax.tree.leaves(types), jax.tree.leaves(totals), strict=True)
    with jax.numpy_dtype_promotion("standard"):
        return all(
            (a.shape, jnp.promote_types(a.dtype, b.dtype)) == (b.shape, b.dtype) for a, b in pairs
        )


def _cast_like(new: jax.Array, old: jax.Array) -> jax.Array:
    return new if jax.typeof(new).dtype == jax.typeof(old).dtype else new.astype(old.dtype)


def _check_verdict(skip: ArrayLike) -> None:
    import chex  # Here, because Optax does not import it, and most programs skip no update.

    message = "`should_skip_update_fn` must return a boolean scalar first. Reduce it with jnp.any."
    chex.assert_shape(skip, (), custom_message=message, exception_type=InvalidArgumentError)
    chex.assert_type(skip, bool, custom_message=message, exception_type=InvalidArgumentError)


class MultiSteps(optax.MultiSteps):
    __doc__ = optax.MultiSteps.__doc__

    def __init__(
        self,
        opt: optax.GradientTransformation,
        every_k_schedule: int | Callable[[jax.Array], ArrayLike],
        use_grad_mean: bool = True,
        should_skip_update_fn: optax.ShouldSkipUpdateFunction | None = None,
        accumulator_dtype: DTypeLike = jnp.float32,
    ) -> None:
        if isinstance(every_k_schedule, int) and every_k_schedule < 1:
            raise InvalidArgumentError(
                f"every_k_schedule is {every_k_schedule}, so no update would ever be applied. "
                "Pass the number of steps to accumulate, 1 or more."
            )
        self._opt: Any = opt
        self._tx: Any = multi_steps(
            opt, every_k_schedule, use_grad_mean, should_skip_update_fn, accumulator_dtype
        )

    @property
    def inner_opt(self) -> optax.GradientTransformationExtraArgs:
        """The wrapped optimizer."""
        return optax.with_extra_args_support(self._opt)

    def init(self, params: PyTree) -> optax.MultiStepsState:
        """The initial state."""
        return self._tx.init(params)

    def update(
        self,
        updates: PyTree,
        state: optax.MultiStepsState,
        params: PyTree = None,
        **extra_args: object,
    ) -> tuple[PyTree, optax.MultiStepsState]:
        """Accumulate `updates`. The result is zero except on every k-th step."""
        return self._tx.update(updates, state, params, **extra_args)

    def gradient_transformation(self) -> optax.GradientTransformation:
        """This optimizer as an `init` and `update` pair."""
        return optax.GradientTransformation(*self._tx)

    def as_recipe_argument(self) -> optax.GradientTransformationExtraArgs:
        """What stands for this optimizer as an argument of another, such as `chain`."""
        return self._tx

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MultiSteps) and type(other) is type(self) and self._tx == other._tx

    def __hash__(self) -> int:
        return hash(self._tx)
