"""What tells one call of `fit` from another."""

import dataclasses

import jax
import optax

from safetrain._support import type_name
from safetrain._training.checkpoints.traces import of_traces
from safetrain._training.data import Data
from safetrain._training.device_state import DeviceState
from safetrain._training.digests import ArrayInfo, ArrayInfos, Digest
from safetrain._training.model import ArrayName, named_leaves
from safetrain._training.objective import Objective
from safetrain._training.placement import is_key
from safetrain._training.plan import Plan
from safetrain._types import PyTree

# The names of the digests. Each reads well after "the", and is stored in checkpoints.
START, UNTRAINED, PATIENCE = "starting weights", "untrained arrays", "patience"
DATA, LOSS = "data", "loss function"
VALIDATION_DATA, VALIDATION_LOSS = "validation data", "loss in validation"
_SHAPES = "shapes of the batches"

_PARTITIONABLE = "jax_threefry_partitionable"  # It changes what a key draws, and not the trace.


@dataclasses.dataclass(frozen=True)
class FitIdentity:
    """A call of `fit`, before its first step.

    Attributes:
        settings: The arguments that must not change when a run resumes.
        digests: The digests of all else that decides the result.
        frozen: The arrays that `wrt` leaves out.
        constants: The other arrays that neither the optimizer nor the loss changes, such as masks.
        injected: For each number that `inject_hyperparams` keeps in the optimizer's state, the name
            of its digest.
    """

    settings: dict[str, object]
    digests: dict[str, Digest]
    frozen: ArrayInfos
    constants: list[ArrayName]
    injected: dict[ArrayName, str]

    def differences(self, saved: dict[str, str | int]) -> list[str]:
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
    settings: dict[str, object],
) -> FitIdentity:
    """Only a trace can speak for a function, so the loss is traced for each shape of batch."""
    carry, names = state.carry, state.model.names
    batches = data.sample_batches(), [] if validation is None else validation.sample_batches()
    training = [objective.trace(carry, state.frozen, x, train=True) for x in batches[0]]
    validating = [objective.trace(carry, state.frozen, x, train=False) for x in batches[1]]
    changing = {i for trace in training for i in trace.changes}

    keys = [array for array in carry.rest.values() if is_key(array)]
    untrained = {i: array for i, array in carry.rest.items() if not is_key(array)}
    frozen = {names[i]: ArrayInfo.of(array) for i, array in state.frozen.items()}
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
        "optimizer": of_traces([state.optimizer.trace]),
        **{label: Digest.of([opt_state[name]]) for name, label in injected.items()},
        "optimizer's first state": Digest.of(opt_state[x] for x in opt_state if x not in injected),
        "random numbers": Digest.of([carry.key_data, jax.config.values[_PARTITIONABLE]]),
        PATIENCE: Digest.of([plan.patience]),
        "min_delta": Digest.of([None if plan.patience is None else plan.min_delta]),
    }
    constants = [names[i] for i in untrained if i not in changing]
    return FitIdentity(settings, digests, frozen, constants, injected)


def _injected(opt_state: PyTree) -> list[bool]:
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
