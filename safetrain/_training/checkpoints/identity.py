"""What tells one call of `fit` from another."""

import dataclasses
from typing import Any

import jax
import optax

from safetrain._support import type_name
from safetrain._training.checkpoints.format_2 import Entry
from safetrain._training.checkpoints.traces import of_traces
from safetrain._training.data import Data
from safetrain._training.device_state import DeviceState
from safetrain._training.digests import Digest
from safetrain._training.model import Name, named_leaves
from safetrain._training.objective import Objective
from safetrain._training.placement import is_key
from safetrain._training.plan import Plan

# The names of the digests. Each reads well after "the", and is stored in checkpoints.
START, UNTRAINED, PATIENCE = "starting weights", "untrained arrays", "patience"
DATA, LOSS = "data", "loss function"
VALIDATION_DATA, VALIDATION_LOSS = "validation data", "loss in validation"
_SHAPES = "shapes of the batches"

_PARTITIONABLE = "jax_threefry_partitionable"  # It changes what a key draws, and not the trace.


@dataclasses.dataclass(frozen=True)
class Identity:
    """A call, before its first step.

    Attributes:
        settings: The arguments that must not change when a run resumes.
        digests: Of all else that decides the result.
        trained: The names of the arrays that the optimizer changes.
        frozen: The arrays that `wrt` leaves out.
        constants: The other arrays that neither the optimizer nor the loss changes, such as masks.
        injected: For each number that `inject_hyperparams` keeps in the optimizer's state, the name
            of its digest.
    """

    settings: dict[str, Any]
    digests: dict[str, Digest]
    trained: list[Name]
    frozen: dict[Name, Entry]
    constants: list[Name]
    injected: dict[Name, str]

    def differences(self, saved: dict[str, Any]) -> list[str]:
        """The names of the digests whose values are not the `saved` ones."""
        names = [name for name, x in self.digests.items() if saved.get(name) != x.value]
        if _SHAPES in names:  # One function has another trace for each shape.
            names = [name for name in names if name not in (LOSS, VALIDATION_LOSS)]
        return names

    def doubts(self) -> dict[str, str]:
        return {name: digest.doubt for name, digest in self.digests.items() if digest.doubt}


def identify(
    objective: Objective,
    state: DeviceState,
    data: Data,
    validation: Data | None,
    plan: Plan,
    settings: dict[str, Any],
) -> Identity:
    """Only a trace can speak for a function, so the loss is traced for each shape of batch."""
    carry, names, stopping = state.carry, objective.model.names, plan.stopping
    batches = data.sample_batches(), [] if validation is None else validation.sample_batches()
    training = [objective.trace(carry, state.frozen, x, train=True) for x in batches[0]]
    validating = [objective.trace(carry, state.frozen, x, train=False) for x in batches[1]]
    changing = {i for trace in training for i in trace.changes}

    keys = [array for array in carry.rest.values() if is_key(array)]
    untrained = {i: array for i, array in carry.rest.items() if not is_key(array)}
    frozen = {names[i]: Entry.of(array) for i, array in state.frozen.items()}
    opt_state = named_leaves("opt_state", carry.opt_state)
    injected = {
        name: f"optimizer's {'/'.join(name[1:])}"
        for name, is_injected in zip(opt_state, _injected(carry.opt_state), strict=True)
        if is_injected
    }
    digests = {
        START: Digest.of([*carry.trainable, *keys]),
        UNTRAINED: Digest.of([*untrained.values(), frozen]),
        DATA: data.digest(plan.steps),
        VALIDATION_DATA: Digest.of([]) if validation is None else validation.digest(),
        _SHAPES: Digest.of(map(type_name, jax.tree.leaves(batches))),
        LOSS: of_traces([x.jaxpr for x in training], [x[1:] for x in training]),
        VALIDATION_LOSS: of_traces([x.jaxpr for x in validating], [x[1:] for x in validating]),
        "optimizer": of_traces([objective.optimizer.trace]),
        **{label: Digest.of([opt_state[name]]) for name, label in injected.items()},
        "optimizer's first state": Digest.of(opt_state[x] for x in opt_state if x not in injected),
        "random numbers": Digest.of([carry.key_data, jax.config.values[_PARTITIONABLE]]),
        PATIENCE: Digest.of([stopping and stopping.patience]),
        "min_delta": Digest.of([stopping and stopping.min_delta]),
    }
    constants = [names[i] for i in untrained if i not in changing]
    trained = [names[i] for i in objective.model.trained]
    return Identity(settings, digests, trained, frozen, constants, injected)


def _injected(opt_state: Any) -> list[bool]:
    """For each leaf, whether it is one of the numbers that `inject_hyperparams` was given."""
    kinds = optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState
    flags: list[bool] = []
    for node in jax.tree.leaves(opt_state, lambda node: isinstance(node, kinds)):
        if not isinstance(node, kinds):
            flags.append(False)
            continue
        for field, value in node._asdict().items():
            flags += [field == "hyperparams" or inner for inner in _injected(value)]
    return flags
