"""The functions that a user passes: their types, and the extra arguments that they ask for."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, Protocol, TypeAlias

from jax.typing import ArrayLike

from safetrain._types import Function, PyTree
from safetrain.errors import InvalidArgumentError

WeightFn: TypeAlias = Callable[[PyTree], ArrayLike]
"""`(batch)`, which returns the number of items that the batch's loss is a mean over."""


# To a type checker, `*args: Any, **kwargs: Any` stands for any further parameters, or none.
class LossFn(Protocol):
    """Returns the loss, or a tuple that starts with the loss."""

    def __call__(
        self, params: PyTree, batch: PyTree, /, *args: Any, **kwargs: Any
    ) -> ArrayLike | tuple[object, ...]: ...


class Callback(Protocol):
    """Only the user knows whether a metric is a float or an array."""

    def __call__(
        self, index: int, metrics: dict[str, Any], params: PyTree, /, *args: Any, **kwargs: Any
    ) -> object: ...


def check_functions(loss_fn: object, tx: object) -> None:
    if not callable(loss_fn):
        raise InvalidArgumentError(
            f"loss_fn is a {type(loss_fn).__name__}. Pass a function of (params, batch)."
        )
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise InvalidArgumentError(
            f"tx is a {type(tx).__name__}, without `init` and `update`. Pass an optimizer, such "
            "as optax.adam(1e-3)."
        )


def asked_for(
    fn: Function, positional: int, names: Collection[str], flags: Collection[str] = ()
) -> list[str]:
    """Which of `names` and `flags` are parameters of `fn`, after its first `positional`.

    One of `names` that has a default other than None, as in `key=my_key`, keeps that value. So does
    any parameter that `functools.partial` has bound.
    """
    try:
        parameters = list(inspect.signature(fn).parameters.values())[positional:]
    except (TypeError, ValueError):
        return []
    asked = [
        p.name
        for p in parameters
        if p.name in flags or (p.name in names and (p.default is p.empty or p.default is None))
    ]
    return [name for name in asked if name not in _bound_keywords(fn)]


def _bound_keywords(fn: Function) -> set[str]:
    """The keywords that a `functools.partial` has filled in. A signature shows them as defaults."""
    fn = inspect.unwrap(fn, stop=lambda each: isinstance(each, functools.partial))
    if not isinstance(fn, functools.partial):
        return set()
    inner = getattr(fn.func, "fun", fn.func)  # `jax.tree_util.Partial` wraps an inner partial.
    return {*fn.keywords, *_bound_keywords(inner)}
