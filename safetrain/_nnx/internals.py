"""All that `nnx.jit` needs of Flax beyond its public API. It is tried once, before it is used."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax
import jax
import numpy as np
from flax import nnx

from safetrain._jax.stages import shardings_of
from safetrain._types import Function, Kwargs

flax_jit: Function = nnx.jit  # As it is before `install()` rebinds the name.
# `set_raw_value` checks the trace level twice, which takes as long as all the rest of a step.
set_value: Callable[[nnx.Variable, object], None] = getattr(
    vars(nnx.Variable).get("_raw_value"), "__set__", nnx.Variable.set_raw_value
)


def values_and_metadata(variables: Sequence[Any]) -> list[object]:
    """The value of each Variable, and then the metadata of each."""
    return [x._raw_value for x in variables] + [x._var_metadata for x in variables]


def module_states(states: Sequence[Any]) -> list[object]:
    """What Flax compares of the `PytreeState` that each module has."""
    return [(x._initializing, x._is_setup) for x in states]


def is_plainly_set(variable: nnx.Variable) -> bool:
    """Whether `set_value` does all that upstream's `jit` would do to `variable`."""
    ways = "set_raw_value", "update_from_state", "__setattr__"
    return all(getattr(type(variable), way) is getattr(nnx.Variable, way) for way in ways)


def replace_jax_jit(wrapper: Any, ours: object) -> tuple[Function, Kwargs]:
    """Put `ours` in place of the `jax.jit` inside `wrapper`, which `nnx.jit` returned.

    Returns:
        The function of pytrees that Flax had jitted, and the shardings that it had given.
    """
    jitted, wrapper.jitted_fn = wrapper.jitted_fn, ours
    return jitted.__wrapped__, shardings_of(jitted)


@functools.cache
def flax_is_as_assumed() -> bool:
    """If not, a newer Flax has changed, and `nnx.jit` is left to it."""
    calls = []

    def unjitted(*args: object) -> object:
        calls.append(pure(*args))
        return calls[-1]

    try:
        with jax.core.eval_context():
            variable = nnx.Variable(np.zeros(()), hijax=False, ref=False, note=1)
            set_value(variable, value := np.ones(()))
            wrapper = flax_jit(lambda variable: "result", graph=True, graph_updates=True)
            pure, _ = replace_jax_jit(wrapper, unjitted)
            raw, metadata = values_and_metadata([variable])
            is_read = raw is value and metadata == variable.get_metadata()
            is_read &= module_states([nnx.pytreelib.PytreeState(True, False)]) == [(True, False)]
            return is_read and wrapper(variable) == calls[0][2] == "result"
    except (AttributeError, LookupError, TypeError, ValueError):
        return False


FLAX_CHANGED = (
    f"safetrain does not recognise the insides of flax {flax.__version__}, so nnx.jit is Flax's "
    "own. Results are right, but calls are no faster. Upgrade safetrain."
)
