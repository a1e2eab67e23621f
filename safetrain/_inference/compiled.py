"""A model as compiled functions of its weights, and of the state that its calls change."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.programs import OwnCache
from safetrain._compile.specialization import Policy, any_deleted
from safetrain._guard.guard import EscapeGuard
from safetrain._inference.models import Apply
from safetrain._inference.template import Name, Named, Template, split
from safetrain._inference.throughput import no_array_error
from safetrain._inference.weights import Arguments, Packing
from safetrain._jax.intercept import untransformed
from safetrain._nnx.form import set_eval_mode
from safetrain._support import is_array
from safetrain.errors import ClosedError, InvalidArgumentError


class ChangesState(Exception):
    """A call changes the model, as decoding does its cache. It must be made with `State`."""

    def __init__(self, names: list[Name]) -> None:
        self.names = names


class State(NamedTuple):
    """What calls have made of the model: its form now, and the arrays that they replaced."""

    template: Template
    arrays: Named


class Recipe(NamedTuple):
    """All that stays the same for the life of a predictor."""

    apply: Apply
    options: dict[str, Any]
    name: str
    sets_eval_mode: bool
    packing: Packing
    lock: Any
    cache: OwnCache


class _Guard(EscapeGuard):
    """Also refuses a function without an array to return. An escape is the better explanation."""

    def __init__(self, did_work: list[bool]) -> None:
        super().__init__()
        self._did_work = did_work

    def run(self, fn: Any, trace: Any) -> Any:
        staged = super().run(fn, trace)
        if not self._did_work[0]:
            raise no_array_error("model")
        return staged


def compile_model(recipe: Recipe, template: Template) -> tuple[Callable[..., Any], ...]:
    """`pure(weights, flags, *inputs)`, and `stateful(state, weights, flags, *inputs)`.

    The first returns the result, or raises `ChangesState`. The second consumes `state`, and returns
    the result and the next state.
    """
    did_work = [False]

    def run(state: State, weights: Arguments, flags: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = recipe.packing.unpack(weights)
        options = {**recipe.options, **dict(flags or ()), **kwargs}
        result, after = _call(recipe, state, given, args, options)
        did_work[0] = any(map(is_array, jax.tree.leaves((result, after))))
        return result, after

    def pure(weights: Arguments, flags: Any, /, *args: Any, **kwargs: Any) -> Any:
        result, after = run(State(template, {}), weights, flags, *args, **kwargs)
        if after.arrays or after.template is not template:
            raise ChangesState(list(after.arrays))
        return result

    def bind(fn: Any, **options: Any) -> Callable[..., Any]:
        fn.__name__ = fn.__qualname__ = recipe.name
        policy = Policy(options, own_cache=recipe.cache)
        return Dispatcher(policy, _Guard(did_work), lock=recipe.lock).bind(fn)

    return bind(pure), bind(run, donate_argnums=0)


def _call(
    recipe: Recipe, state: State, given: Named, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, State]:
    def build() -> Any:
        variables = state.template.join(given | state.arrays)
        if recipe.sets_eval_mode:
            set_eval_mode(variables)
        return variables

    result, after = recipe.apply(build(), *args, **kwargs)
    if after is None:
        return result, state
    (before, _), (template, arrays) = (split(_without_sown(x)) for x in (build(), after))
    changed = {name: x for name, x in arrays.items() if x is not given.get(name)}
    return result, State(state.template if template == before else template, changed)


def _without_sown(variables: Any) -> Any:
    """`sow` appends to a tuple, which would grow with every call if it were carried."""
    for node in jax.tree.leaves(variables, lambda node: isinstance(node, nnx.Module)):
        if isinstance(node, nnx.Module):
            nnx.pop(node, nnx.Intermediate)
    return variables


class Carrier:
    """Calls `stateful` as if it were `pure`, one call at a time, on a state of its own.

    Args:
        names: Of the arrays that calls are known to replace. With copies of those from the start,
            the first call runs the same program as the next.
    """

    def __init__(
        self, recipe: Recipe, template: Template, stateful: Callable[..., Any], names: list[Name]
    ) -> None:
        self._recipe, self._template, self._stateful = recipe, template, stateful
        self._names = names
        self._state: State | None = None

    def restarted(self) -> "Carrier":
        return Carrier(self._recipe, self._template, self._stateful, self._names)

    def __call__(self, weights: Arguments, flags: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not untransformed():
            raise InvalidArgumentError(
                "This predictor carries state from call to call, such as a KV cache or random "
                "state, so it cannot be called inside jit, grad, vmap or scan. Move the "
                "transformation into the model, or into a function that inference is given."
            )
        with self._recipe.lock:
            if self._state is None:
                self._state = State(
                    self._template, self._recipe.packing.copies(weights, self._names)
                )
            try:
                result, self._state = self._stateful(self._state, weights, flags, *args, **kwargs)
            except (RuntimeError, ValueError) as error:
                if "deleted" in str(error) and any_deleted(list(self._state.arrays.values())):
                    raise ClosedError(
                        "The predictor's state was lost in a call that failed. Call reset()."
                    ) from error
                raise
            return result
