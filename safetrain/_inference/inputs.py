"""NNX Variables among a call's inputs, such as `rngs`, which change as in a plain call."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from safetrain._nnx.optional import nnx


class ChangedInputs(NamedTuple):
    """A result, and the new values of the inputs' Variables, by their places among those."""

    result: Any
    values: dict[int, Any]

    def written_to(self, inputs: Any) -> Any:
        """The result, once the caller's own `inputs` have those values."""
        variables = _variables(inputs)
        for i, value in self.values.items():
            variables[i].set_raw_value(value)
        return self.result


def watch(inputs: Any) -> Callable[[Any], Any]:
    """A function that adds to a result what has changed in `inputs` since now, if anything has."""
    before = [(variable, jax.tree.leaves(variable)) for variable in _variables(inputs)]

    def with_changes(result: Any) -> Any:
        values = {
            i: variable.get_raw_value()
            for i, (variable, old) in enumerate(before)
            if len(new := jax.tree.leaves(variable)) != len(old)
            or any(map(operator.is_not, old, new))
        }
        return ChangedInputs(result, values) if values else result

    return with_changes


def _variables(inputs: Any) -> list[nnx.Variable[Any]]:
    leaves = jax.tree.leaves(inputs, lambda node: isinstance(node, nnx.Variable))
    return [leaf for leaf in leaves if isinstance(leaf, nnx.Variable)]
