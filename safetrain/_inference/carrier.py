"""The state that a predictor carries from call to call."""

import warnings
from typing import Any

from safetrain._compile.specialization import any_deleted
from safetrain._inference.compiled import Compiled, Recipe, State, Static, nested_call_error
from safetrain._inference.template import Name
from safetrain._inference.weights import Arguments
from safetrain._jax.intercept import untransformed
from safetrain.errors import ClosedError

_GROWING_CALLS = 4


class Carrier:
    """Calls `stateful` as if it were `pure`, one call at a time, on a state of its own.

    Args:
        names: Of the arrays that calls are known to replace. With copies of those from the start,
            the first call runs the same program as the next.
    """

    def __init__(self, recipe: Recipe, compiled: Compiled, names: list[Name]) -> None:
        self._recipe, self._compiled, self._names = recipe, compiled, names
        self._state: State | None = None
        self._growing_calls = 0

    def restarted(self) -> "Carrier":
        return Carrier(self._recipe, self._compiled, self._names)

    def __call__(self, weights: Arguments, flags: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled = self._compiled
        with self._recipe.lock:
            if not untransformed():
                template, arrays = self._state or (compiled.template, {})
                if template != compiled.template:
                    raise nested_call_error()
                return compiled.detached(Static(arrays), weights, flags, *args, **kwargs)
            if self._state is None:
                copies = self._recipe.packing.copies(weights, self._names)
                self._state = State(compiled.template, copies)
            before = self._state
            try:
                result, self._state = compiled.stateful(before, weights, flags, *args, **kwargs)
            except (RuntimeError, ValueError) as error:
                if "deleted" in str(error) and any_deleted(list(before.arrays.values())):
                    raise ClosedError(
                        "The predictor's state was lost in a call that failed. Call reset()."
                    ) from error
                raise
            if len(names := self._state.template.names) > len(before.template.names):
                self._note_growth(min(set(names).difference(before.template.names)))
            return result

    def _note_growth(self, name: Name) -> None:
        self._growing_calls += 1
        if self._growing_calls == _GROWING_CALLS:
            warnings.warn(
                f"The model keeps adding arrays to itself, such as {'/'.join(name)}, so calls keep "
                "compiling and memory grows. If that is a record, sow it as a subclass of "
                "nnx.Intermediate, which is not carried. Otherwise call reset() in between.",
                stacklevel=4,
            )
