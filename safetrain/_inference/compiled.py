"""A model as compiled functions of its weights, and of the state that its calls change."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.errors
import jax

from safetrain._compile.cache import Holder
from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.recompiles import Recompiles, by_name
from safetrain._compile.specialization import Policy
from safetrain._guard.guard import EscapeGuard
from safetrain._inference.inputs import watch
from safetrain._inference.models import Apply
from safetrain._inference.template import Name, Named, Template, random_state, split
from safetrain._inference.throughput import no_array_error
from safetrain._inference.weights import Arguments, Packing
from safetrain._jax.jaxprs import used_inputs
from safetrain._nnx.form import in_eval_mode, is_nnx
from safetrain._nnx.optional import nnx
from safetrain._support import is_array
from safetrain.errors import InvalidArgumentError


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
    programs: Holder


class Compiled(NamedTuple):
    """The ways to call a model of one form. The last arguments are `weights, flags, *inputs`.

    Attributes:
        pure: Returns the result, or raises `ChangesState`.
        stateful: First takes a `State`, which it consumes. Returns the result and the next state.
        detached: For use inside a transformation, where nothing can be carried. First takes the
            names of what has been. It refuses a call that reads any of that, or that changes more
            than random state that it does not use, as `nnx.RNN` does.
    """

    template: Template
    pure: Callable[..., Any]
    stateful: Callable[..., Any]
    detached: Callable[..., Any]


@jax.tree_util.register_static
class Static(tuple[Any, ...]):
    """An argument that stays a Python value."""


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


def compile_model(recipe: Recipe, template: Template) -> Compiled:
    did_work = [False]

    def run(state: State, given: Named, flags: Any, args: Any, kwargs: Any) -> tuple[Any, State]:
        with_changes = watch((args, kwargs))
        options = {**recipe.options, **dict(flags or ()), **kwargs}
        result, after = _call(recipe, state, given, args, options)
        result = with_changes(result)
        did_work[0] = any(map(is_array, jax.tree.leaves((result, after))))
        return result, after

    def stateful(state: State, weights: Arguments, flags: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run(state, recipe.packing.unpack(weights), flags, args, kwargs)

    def pure(weights: Arguments, flags: Any, /, *args: Any, **kwargs: Any) -> Any:
        result, after = stateful(State(template, {}), weights, flags, *args, **kwargs)
        if after.arrays or after.template is not template:
            raise ChangesState(list(after.arrays))
        return result

    def detached(
        carried: Static, weights: Arguments, flags: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        given, stale = recipe.packing.unpack(weights), set(carried)
        random = random_state(template.join(given))

        def call(arrays: list[Any], inputs: Any) -> Any:
            named = dict(zip(given, arrays, strict=True))
            result, after = run(State(template, {}), named, flags, *inputs)
            if after.template is not template or after.arrays.keys() - random:
                raise nested_call_error()
            stale.update(after.arrays)
            return result

        arguments = list(given.values()), (args, kwargs)
        used = used_inputs(jax.make_jaxpr(call)(*arguments))
        if stale.intersection(itertools.compress(given, used)):
            raise nested_call_error()
        return call(*arguments)

    recompiles = Recompiles(f"The predictor of {recipe.name}", _inputs)

    def bind(fn: Any, **options: Any) -> Callable[..., Any]:
        fn.__name__ = fn.__qualname__ = recipe.name
        policy = Policy(options, holder=recipe.programs, recompiles=recompiles)
        return Dispatcher(policy, _Guard(did_work), lock=recipe.lock).bind(fn)

    return Compiled(template, bind(pure), bind(stateful, donate_argnums=0), bind(detached))


def _inputs(fn: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """What the user passed to a predictor, from what `Compiled`'s function was passed."""
    inputs = by_name(fn, args, kwargs).get("args", ())
    return {f"args[{i}]": value for i, value in enumerate(inputs)} | kwargs


def _call(
    recipe: Recipe, state: State, given: Named, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, State]:
    def build() -> Any:
        variables = state.template.join(given | state.arrays)
        return in_eval_mode(variables) if recipe.sets_eval_mode else variables

    try:
        result, after = recipe.apply(build(), *args, **kwargs)
    except flax.errors.TraceContextError as error:
        if any(map(is_nnx, jax.tree.leaves(recipe.options, is_nnx))):
            error.add_note(
                "The options of inference cannot change. Pass an object that does, such as rngs, "
                "to each call instead: predict(x, rngs=rngs)."
            )
        raise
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


def nested_call_error() -> InvalidArgumentError:
    return InvalidArgumentError(
        "This predictor carries state from call to call, such as a KV cache or random state, so it "
        "cannot be called inside jit, grad, vmap or scan. Move the transformation into the model, "
        "or into a function that inference is given."
    )
