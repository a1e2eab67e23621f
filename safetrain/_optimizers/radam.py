"""Rectified Adam (Liu et al., 2020, "On the Variance of the Adaptive Learning Rate and Beyond")."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from optax import chain, scale_by_learning_rate  # Before `install()` rebinds them.

from safetrain._optimizers.parts import library
from safetrain._optimizers.rectification import Decay, rectification
from safetrain._optimizers.wrappers import library_function
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError


@library_function
def scale_by_radam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    threshold: ArrayLike = 5.0,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformation:
    """Rescale updates by Rectified Adam, with `optax.scale_by_radam`'s state.

    Args:
        b1: Decay rate of the gradients' moving average.
        b2: Decay rate of the squared gradients' moving average.
        eps: Added to the denominator, outside the square root.
        eps_root: Added to the denominator, inside the square root.
        threshold: The average's effective length from which steps are adaptive.
        nesterov: Whether to use Nesterov momentum.

    Examples:
        >>> import jax.numpy as jnp, safetrain
        >>> tx, grads = safetrain.scale_by_radam(), jnp.array(2.0)
        >>> updates, state = tx.update(grads, tx.init(grads))  # Early steps are not adaptive.
        >>> round(float(updates), 4)
        2.0
    """
    _check_decay("b1", b1, above=-1)
    _check_decay("b2", b2, above=0)

    def init(params: optax.Params) -> optax.ScaleByAdamState:
        zeros = optax.tree.zeros_like
        return optax.ScaleByAdamState(jnp.zeros([], jnp.int32), zeros(params), zeros(params))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None
    ) -> tuple[PyTree, optax.ScaleByAdamState]:
        _check_representable(state.nu, eps=eps, eps_root=eps_root)
        widest = jax.dtypes.canonicalize_dtype(float)
        first, second = Decay(b1, widest), Decay(b2, widest)
        count = optax.safe_increment(state.count)
        rectified, factor = rectification(second, count, threshold)
        # The step is (of_mu * mu + of_grad * grad) / (sqrt(of_nu * nu + floor) + offset). Before
        # rectification these scalars make the denominator 1, so no array needs a `where`.
        of_mu, of_grad = factor / first.power(count)[1], None
        if nesterov:
            of_grad = first.rest * of_mu
            of_mu = first.rate * factor / first.power(optax.safe_increment(count))[1]
        scalars = (
            *(first.rate, first.rest, second.rest, of_mu, of_grad),
            jnp.where(rectified, 1 / second.power(count)[1], 0.0),
            jnp.where(rectified, jnp.asarray(eps_root).astype(widest), 0.0),
            jnp.where(rectified, jnp.asarray(eps).astype(widest), 1.0),
        )
        by_dtype: dict[np.dtype, tuple[jax.Array, ...]] = {}

        def step(
            grad: jax.Array | None, mu: jax.Array, nu: jax.Array
        ) -> tuple[jax.Array | None, ...]:
            if grad is None:
                return None, None, None
            with jax.numpy_dtype_promotion("standard"):
                kept = jnp.result_type(grad, mu, 1.0), jnp.result_type(jnp.real(grad), nu, 1.0)
                working = jnp.promote_types(kept[0], jnp.float32)
                real = jnp.finfo(working).dtype
                if real not in by_dtype:
                    by_dtype[real] = jax.tree.map(lambda s: s.astype(real), scalars)
                grad, mu = jnp.asarray(grad, working), jnp.asarray(mu, working)
                new, mu, nu = _step(grad, mu, jnp.real(nu).astype(real), *by_dtype[real])
            return new.astype(kept[0]), mu.astype(kept[0]), nu.astype(kept[1])

        grads, tree = jax.tree.flatten(updates, is_leaf=lambda x: x is None)
        steps = list(map(step, grads, tree.flatten_up_to(state.mu), tree.flatten_up_to(state.nu)))
        new, mu, nu = (tree.unflatten([leaf[i] for leaf in steps]) for i in range(3))
        return new, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(init, update)


def _step(
    grad: jax.Array, mu: jax.Array, nu: jax.Array, *scalars: jax.Array
) -> tuple[jax.Array, ...]:
    b1, rest1, rest2, of_mu, of_grad, of_nu, floor, offset = scalars
    largest = jnp.finfo(nu.dtype).max
    square = jnp.real(grad * grad.conj()) if jnp.iscomplexobj(grad) else grad * grad
    mu = b1 * mu + rest1 * grad
    # Not `b2 * nu`: the rounding of b2 would compound with every step. The bound keeps a square
    # that overflowed from becoming inf - inf.
    nu = nu + rest2 * (jnp.minimum(square, largest) - jnp.minimum(nu, largest))
    numerator = of_mu * mu if of_grad is None else of_mu * mu + of_grad * grad
    return numerator / (_root(of_nu * nu + floor) + offset), mu, nu


@jax.custom_jvp
def _root(x: jax.Array) -> jax.Array:
    """A square root with slope 0 at 0, where a zero gradient would otherwise give 0 * inf."""
    return jnp.sqrt(x)


@_root.defjvp
def _root_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    root = _root(*primals)
    return root, jnp.where(root > 0, 0.5 / jnp.where(root > 0, root, 1), 0) * tangents[0]


@library_function
def radam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    threshold: ArrayLike = 5.0,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The Rectified Adam optimizer, with `optax.radam`'s state.

    Args:
        learning_rate: A number, or a schedule that maps the step count to one.
        b1: Decay rate of the gradients' moving average.
        b2: Decay rate of the squared gradients' moving average.
        eps: Added to the denominator, outside the square root.
        eps_root: Added to the denominator, inside the square root.
        threshold: The average's effective length from which steps are adaptive.
        nesterov: Whether to use Nesterov momentum.

    Examples:
        >>> import jax.numpy as jnp, safetrain
        >>> tx, grads = safetrain.radam(0.5), jnp.array(2.0)
        >>> updates, state = tx.update(grads, tx.init(grads))  # Early steps are not adaptive.
        >>> round(float(updates), 4)
        -1.0
    """
    return chain(
        library[scale_by_radam](b1, b2, eps, eps_root, threshold, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


def _check_decay(name: str, rate: Any, above: float) -> None:
    if isinstance(rate, jax.Array):
        return
    if callable(rate) or np.ndim(rate) or not above <= rate < 1:
        raise InvalidArgumentError(
            f"{name} must be a number with {above} <= {name} < 1, but is {rate!r}. It is a decay "
            "rate, such as 0.9; to schedule it, use inject_hyperparams."
        )


def _check_representable(nu: optax.Updates, **epsilons: ArrayLike) -> None:
    for name, eps in epsilons.items():
        if isinstance(eps, jax.Array) or not np.any(eps):
            continue
        for dtype in {jnp.result_type(leaf, 1.0) for leaf in jax.tree.leaves(nu)}:
            if np.any(np.asarray(eps) < float(tiny := jnp.finfo(dtype).tiny)):
                raise InvalidArgumentError(
                    f"{name}={eps} is smaller than the smallest normal {dtype} number, so it "
                    f"cannot protect the division. Raise it to {tiny}, or use a wider dtype."
                )
