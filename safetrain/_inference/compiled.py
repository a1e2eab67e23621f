"""A model as compiled functions of its weights, and of the state that its calls change."""

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

import jax

from safetrain._compile import policies
from safetrain._compile.cache import ProgramHolder
from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.function_state import FunctionState
from safetrain._compile.report.recompiles import Recompiles, by_name
from safetrain._guard.guard import EscapeGuard
from safetrain._inference.template import Template, WeightName, Weights, random_state, split
from safetrain._inference.throughput import no_array_error
from safetrain._inference.weights import PackedWeights, Packing
from safetrain._jax.jaxprs import used_inputs
from safetrain._jax.traces import current_trace, freed_on_error
from safetrain._models.calling import Forward
from safetrain._support import is_array
from safetrain._types import Args, Function, Kwargs, PyTree
from safetrain.errors import InvalidArgumentError

T = TypeVar("T")


class ChangesState(Exception):
    """A call changes the model, as decoding does its cache, and so needs a `CarriedState`."""

    def __init__(self, names: list[WeightName]) -> None:
        self.names = names


class CarriedState(NamedTuple):
    """What calls have made of the model: its form now, and the arrays that they replaced."""

    template: Template
    arrays: Weights


class PredictorSetup(NamedTuple):
    """All that stays the same for the life of a predictor."""

    forward: Forward
    name: str
    packing: Packing
    lock: AbstractContextManager[object]
    programs: ProgramHolder


class CompiledModel(NamedTuple):
    """The ways to call a model of one form. The last arguments are the weights and the inputs.

    Attributes:
        pure: Returns the result, or raises `ChangesState`.
        stateful: First takes and consumes a `CarriedState`. Returns the result and the next state.
        detached: For use inside a transformation, where nothing can be carried. First takes the
            names of the arrays that earlier calls replaced. It refuses a call that reads any of
            those, or that changes anything but random state that it does not use (`nnx.RNN` does).
    """

    setup: PredictorSetup
    template: Template
    pure: Function
    stateful: Function
    detached: Function


@jax.tree_util.register_static
class StaticTuple(tuple):
    """An argument that stays a Python value. As a keyword, it wraps one boolean or string."""


class _Guard(EscapeGuard):
    """Also refuses a function without an array to return. An escape is the better explanation."""

    def __init__(self, did_work: list[bool]) -> None:
        super().__init__()
        self._did_work = did_work

    def run(self, fn: Function, trace: Callable[[Function], T]) -> T:
        result = super().run(fn, trace)
        if not self._did_work[0]:
            raise no_array_error("model")
        return result


def compile_model(setup: PredictorSetup, template: Template) -> CompiledModel:
    did_work = [False]

    def run(
        state: CarriedState, given: Weights, args: Args, kwargs: Kwargs
    ) -> tuple[PyTree, CarriedState]:
        kwargs = {name: x[0] if type(x) is StaticTuple else x for name, x in kwargs.items()}
        build = functools.partial(state.template.join, given | state.arrays)
        result, versions = setup.forward.run(build, args, kwargs)
        if versions is not None:
            (before, _), (after, arrays) = map(split, versions)
            changed = {name: x for name, x in arrays.items() if x is not given.get(name)}
            state = CarriedState(state.template if after == before else after, changed)
        did_work[0] = any(map(is_array, jax.tree.leaves((result, state))))
        return result, state

    # JAX fails on a keyword that has the name of a positional parameter. So these functions have
    # none that a model may take, such as `state`, `weights` or `args`.
    def stateful(
        _state: CarriedState, _weights: PackedWeights, /, *predictor_args: PyTree, **kwargs: PyTree
    ) -> tuple[PyTree, CarriedState]:
        return run(_state, setup.packing.unpack(_weights), predictor_args, kwargs)

    def pure(_weights: PackedWeights, /, *predictor_args: PyTree, **kwargs: PyTree) -> PyTree:
        result, after = stateful(CarriedState(template, {}), _weights, *predictor_args, **kwargs)
        if after.arrays or after.template is not template:
            raise ChangesState(list(after.arrays))
        return result

    def detached(
        _carried: StaticTuple, _weights: PackedWeights, /, *predictor_args: PyTree, **kwargs: PyTree
    ) -> PyTree:
        given, stale = setup.packing.unpack(_weights), set(_carried)
        random = random_state(template.join(given))

        def call(arrays: list[jax.typing.ArrayLike], inputs: tuple[Args, Kwargs]) -> PyTree:
            named = dict(zip(given, arrays, strict=True))
            result, after = run(CarriedState(template, {}), named, *inputs)
            if after.template is not template or after.arrays.keys() - random:
                raise nested_call_error()
            stale.update(after.arrays)
            return result

        arguments = list(given.values()), (predictor_args, kwargs)
        used = used_inputs(jax.make_jaxpr(freed_on_error(current_trace())(call))(*arguments))
        if stale.intersection(itertools.compress(given, used)):
            raise nested_call_error()
        return call(*arguments)

    recompiles = Recompiles(f"The predictor of {setup.name}", _inputs)

    def bind(fn: Function, hides_nodes: bool = False, **options: object) -> Function:
        fn.__name__ = fn.__qualname__ = setup.name
        state = FunctionState(
            policies.STEP,
            options,
            guard=_Guard(did_work),
            recompiles=recompiles,
            holder=setup.programs,
            lock=setup.lock,
            hides_nodes=hides_nodes,
        )
        return Dispatcher(state).bind(fn)

    # JAX would keep the structure of a call that donates, and the state's has the whole template.
    carrying = bind(stateful, hides_nodes=True, donate_argnums=0)
    return CompiledModel(setup, template, bind(pure), carrying, bind(detached))


def _inputs(fn: Function, args: Args, kwargs: Kwargs) -> Kwargs:
    """What the user passed to a predictor, from what `CompiledModel`'s function was passed."""
    inputs = by_name(fn, args, kwargs).get("predictor_args", ())
    traced = {name: value for name, value in kwargs.items() if type(value) is not StaticTuple}
    return {f"args[{i}]": value for i, value in enumerate(inputs)} | traced


def nested_call_error() -> InvalidArgumentError:
    return InvalidArgumentError(
        "This predictor carries state from call to call, such as a KV cache or random state, so it "
        "cannot be called inside jit, grad, vmap or scan. Move the transformation into the model, "
        "or into a function that inference is given."
    )
