"""`safetrain.compile_once`."""

from typing import cast

import optax

from safetrain._optimizers.parts import FromRecipe, Pure
from safetrain._optimizers.wrappers import library_function
from safetrain._types import Function, OptaxOptimizer
from safetrain.errors import InvalidArgumentError


def compile_once(tx: OptaxOptimizer) -> optax.GradientTransformation:
    """Give another library's transformation the treatment of `safetrain.optax`'s own.

    Its un-jitted `update` runs as one program, which a rebuilt one that computes the same shares,
    and its initial state is safe to donate. Like `tx`, the result equals only itself.

    This assumes that `tx.update` is pure: that it reads no configuration that changes, draws no
    host random numbers and has no side effects, and likewise any schedule inside it. It is traced
    once for each signature, so such things would be frozen. Callables passed to `update` are still
    evaluated on every step, and an `update` that cannot be traced runs un-jitted.

    Args:
        tx: Anything with Optax's `init` and `update`. One of ours is returned as it is.

    Examples:
        >>> import jax.numpy as jnp, optax, safetrain
        >>> tx = safetrain.compile_once(optax.stateless(lambda grads, params: -jnp.sign(grads)))
        >>> grads = jnp.array([3.0, -2.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [-1.0, 1.0]
    """
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise InvalidArgumentError(
            f"tx must have `init` and `update` functions, but is a {type(tx).__name__}. If it is "
            "a factory, call it first: compile_once(factory(learning_rate))."
        )
    if isinstance(tx.init, FromRecipe) and isinstance(tx.update, FromRecipe):
        return cast(optax.GradientTransformation, tx)
    return compiled(Pure(tx.init), Pure(tx.update), type(tx) is not optax.GradientTransformation)


@library_function
def compiled(init: Function, update: Function, extra_args: bool) -> optax.GradientTransformation:
    """The factory whose recipe `compile_once` returns. Pickles name this function."""
    kind = optax.GradientTransformationExtraArgs if extra_args else optax.GradientTransformation
    return kind(init, update)
