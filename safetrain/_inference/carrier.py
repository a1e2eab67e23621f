"""The state that a predictor carries from call to call."""

import warnings

from safetrain._compile.call import any_deleted
from safetrain._inference.compiled import (
    CarriedState,
    CompiledModel,
    StaticTuple,
    nested_call_error,
)
from safetrain._inference.template import WeightName
from safetrain._inference.weights import PackedWeights
from safetrain._jax.errors import is_about_a_deleted_array
from safetrain._jax.intercept import untransformed
from safetrain._types import PyTree
from safetrain.errors import ClosedError

_GROWING_CALLS = 4


class Carrier:
    """Stands in for `CompiledModel.pure`, by calling `stateful` on a state that it keeps.

    Args:
        names: Of the arrays that calls are known to replace. The state starts with copies of
            these arrays, so that the first call runs the same program as the next.
    """

    def __init__(self, compiled: CompiledModel, names: list[WeightName]) -> None:
        self._compiled, self._names = compiled, names
        self._state: CarriedState | None = None
        self._growing_calls = 0

    def restarted(self) -> "Carrier":
        return Carrier(self._compiled, self._names)

    def __call__(self, weights: PackedWeights, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        compiled = self._compiled
        with compiled.setup.lock:
            if not untransformed():
                template, arrays = self._state or (compiled.template, {})
                if template != compiled.template:
                    raise nested_call_error()
                return compiled.detached(StaticTuple(arrays), weights, *args, **kwargs)
            if self._state is None:
                copies = compiled.setup.packing.copies(weights, self._names)
                self._state = CarriedState(compiled.template, copies)
            before = self._state
            try:
                result, self._state = compiled.stateful(before, weights, *args, **kwargs)
            except (RuntimeError, ValueError) as error:
                if is_about_a_deleted_array(error) and any_deleted(list(before.arrays.values())):
                    raise ClosedError(
                        "The predictor's state was lost in a call that failed. Call reset()."
                    ) from error
                raise
            if len(names := self._state.template.names) > len(before.template.names):
                self._note_growth(min(set(names).difference(before.template.names)))
            return result

    def _note_growth(self, name: WeightName) -> None:
        self._growing_calls += 1
        if self._growing_calls == _GROWING_CALLS:
            warnings.warn(
                f"The model keeps adding arrays to itself, such as {'/'.join(name)}, so calls keep "
                "compiling and memory grows. If that is a record, sow it as a subclass of "
                "nnx.Intermediate, which is not carried. Otherwise call reset() in between.",
                stacklevel=4,
            )
