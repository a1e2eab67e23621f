"""`MultiSteps`, with the inner optimizer run on the emitting step alone where that is faster."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from safetrain._compile.staging import Staged
from safetrain._jax import jaxprs
from safetrain._optimizers.wrappers import library_function
from safetrain.errors import InvalidArgumentError


@library_function
def multi_steps(
    opt: Any, every_k: Any, use_grad_mean: bool, should_skip: Any, accumulator_dtype: Any
) -> optax.GradientTransformationExtraArgs:
    upstream = optax.MultiSteps(opt, every_k, use_grad_mean, should_skip, accumulator_dtype)
    dtype = accumulator_dtype and jax.dtypes.canonicalize_dtype(accumulator_dtype)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        k = every_k(state.gradient_step) if callable(every_k) else every_k
        skip, skip_state = None, ()
        if should_skip is not None:
            skip, skip_state = should_skip(updates, state.gradient_step, params)
            _check_verdict(skip)

        def accumulate(grad: Any, total: Any) -> Any:
            new = total + (grad - total) / (state.mini_step + 1) if use_grad_mean else total + grad
            return new if skip is None else jnp.where(skip, total, new)

        def inner_step(totals: Any, inner_state: Any) -> Any:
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


def _emit_if(emitting: Any, inner_step: Any, totals: Any, inner_state: Any) -> Any:
    """The updates, inner state and totals: from `inner_step` and zeroed, or zero and unchanged."""
    step = Staged.of(inner_step, (totals, inner_state), hide_nodes=True)
    # A GPU's host would wait for the branch's condition, which takes longer than a cheap step.
    stalls = jax.default_backend() == "gpu" and _is_cheap(step) and _is_alike_everywhere(emitting)
    if stalls or _reshards(step, totals, inner_state):
        return _by_selection(step, emitting, totals, inner_state)
    return _by_branch(step, emitting, totals, inner_state)


def _is_cheap(step: Staged) -> bool:
    """Whether it has no product of matrices, loop or callback, so that running it costs little."""
    dear = *jaxprs.CONTROL_FLOW, jax.lax.dot_general_p
    return not step.jaxpr.effects and not any(
        eqn.primitive in dear or jaxprs.is_callback(eqn) for eqn in jaxprs.all_equations(step.jaxpr)
    )


def _reshards(step: Staged, totals: Any, inner_state: Any) -> bool:
    """Under an explicit mesh a sharding is part of a type, and both branches need the same."""
    before = [jax.typeof(x).sharding.spec for x in jax.tree.leaves((totals, inner_state))]
    after = [aval.sharding.spec for aval in jax.tree.leaves(_result_types(step))]
    return before != after and any(map(any, before + after))


def _result_types(step: Staged) -> Any:
    return step.out_tree.unflatten([var.aval for var in step.jaxpr.outvars])


def _is_alike_everywhere(flag: Any) -> bool:
    """Under `shard_map`, a flag that varies between devices changes the type of what it selects."""
    return bool(jax.typeof(flag) == jax.typeof(jnp.zeros((), bool)))


def _by_selection(step: Staged, emitting: Any, totals: Any, inner_state: Any) -> Any:
    either = functools.partial(jnp.where, emitting)

    def guarded(x: Any) -> Any:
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


def _by_branch(step: Staged, emitting: Any, totals: Any, inner_state: Any) -> Any:
    types = _result_types(step)[0]

    def either(emitted: Any, held: Any) -> Any:
        return jnp.where(emitting, emitted, held)

    if not _fits_in(types, totals):
        zeros = jax.tree.map(_zeros, types)
        final, state = jax.lax.cond(
            emitting, step.evaluate, lambda t, s: (zeros, s), totals, inner_state
        )
        return final, state, jax.tree.map(lambda total: either(0, total), totals)

    # The updates take the totals' place. With one branch the identity, XLA runs the other in
    # place; any other arrangement copies the whole state on every step.
    def emit(totals: Any, state: Any) -> Any:
        final, state = step.evaluate(totals, state)
        return jax.tree.map(_cast_like, final, totals), state

    shared, state = jax.lax.cond(emitting, emit, lambda *same: same, totals, inner_state)
    final = jax.tree.map(lambda x, t: either(x, 0).astype(t.dtype), shared, types)
    return final, state, jax.tree.map(lambda x: either(0, x), shared)


def _zeros(aval: Any) -> jax.Array:
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)


def _fits_in(types: Any, totals: Any) -> bool:
    """Whether arrays of `types` can be stored in `totals` without loss."""
    if jax.tree.structure(types) != jax.tree.structure(totals):
        return False
    pairs = zip(jax.tree.leaves(types), jax.tree.leaves(totals), strict=True)
    with jax.numpy_dtype_promotion("standard"):
        return all(
            (a.shape, jnp.promote_types(a.dtype, b.dtype)) == (b.shape, b.dtype) for a, b in pairs
        )


def _cast_like(new: Any, old: Any) -> Any:
    return new if jax.typeof(new).dtype == jax.typeof(old).dtype else new.astype(old.dtype)


def _check_verdict(skip: Any) -> None:
    import chex  # Here, because Optax does not import it, and most programs skip no update.

    message = "`should_skip_update_fn` must return a boolean scalar first. Reduce it with jnp.any."
    chex.assert_shape(skip, (), custom_message=message, exception_type=InvalidArgumentError)
    chex.assert_type(skip, bool, custom_message=message, exception_type=InvalidArgumentError)


class MultiSteps(optax.MultiSteps):
    __doc__ = optax.MultiSteps.__doc__

    def __init__(
        self,
        opt: Any,
        every_k_schedule: Any,
        use_grad_mean: bool = True,
        should_skip_update_fn: Any = None,
        accumulator_dtype: Any = jnp.float32,
    ) -> None:
        if isinstance(every_k_schedule, int) and every_k_schedule < 1:
            raise InvalidArgumentError(
                f"every_k_schedule is {every_k_schedule}, so no update would ever be applied. "
                "Pass the number of steps to accumulate, 1 or more."
            )
        self._opt = opt
        self._tx: Any = multi_steps(
            opt, every_k_schedule, use_grad_mean, should_skip_update_fn, accumulator_dtype
        )

    @property
    def inner_opt(self) -> optax.GradientTransformationExtraArgs:
        """The wrapped optimizer."""
        return optax.with_extra_args_support(self._opt)

    def init(self, params: Any) -> optax.MultiStepsState:
        """The initial state."""
        return self._tx.init(params)

    def update(self, updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        """Accumulate `updates`. The result is zero except on every k-th step."""
        return self._tx.update(updates, state, params, **extra_args)

    def gradient_transformation(self) -> optax.GradientTransformation:
        """This optimizer as an `init` and `update` pair."""
        return optax.GradientTransformation(*self._tx)

    def as_recipe_argument(self) -> optax.GradientTransformationExtraArgs:
        return self._tx

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MultiSteps) and type(other) is type(self) and self._tx == other._tx

    def __hash__(self) -> int:
        return hash(self._tx)
