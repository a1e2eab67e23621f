"""The arrays that a fit has on the devices, and who owns them."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from safetrain._support import check_count, refuse_masked
from safetrain._training.model import Name, Numbered, named_leaves, type_difference
from safetrain._training.objective import Carry, Objective
from safetrain._training.placement import Placement, in_device_memory, put, with_type_of
from safetrain.errors import InvalidArgumentError

_LARGE_BYTES = 1 << 20


class DeviceState:
    """The state at step 0, and from then on.

    Args:
        arrays: The caller's own.
        opt_state: A state to start from, in place of the optimizer's first.

    Attributes:
        leaves: The carry's, which each step donates. All are in buffers that we made.
        structure: The carry's.
        frozen: Arrays that may be the caller's, and so are never donated or deleted.
    """

    def __init__(
        self,
        objective: Objective,
        arrays: Numbered,
        placement: Placement,
        seed: int,
        opt_state: Any = None,
    ) -> None:
        check_count("seed", seed, least=0)
        self._model, self._placement = objective.model, placement
        key_data = np.asarray(jax.random.key_data(jax.random.key(seed)))
        elsewhere = {*self._model.trained, *self._model.frozen}
        with placement.active():
            tied = {id(arrays[i]): arrays[i] for i in self._model.frozen}
            placed = {key: placement.borrow(array) for key, array in tied.items()}
            self.frozen = {i: placed[id(arrays[i])] for i in self._model.frozen}
            trainable = placement.copy_in([arrays[i] for i in self._model.trained])
            rest = placement.copy_in({i: x for i, x in arrays.items() if i not in elsewhere})
            counters = placement.copy_in((np.int32(0), key_data))
            self.carry = Carry(trainable, rest, self._first_state(objective, trainable), *counters)
        if opt_state is not None:
            self._start_from(named_leaves("opt_state", opt_state))

    @property
    def carry(self) -> Carry:
        return self.structure.unflatten(self.leaves)

    @carry.setter
    def carry(self, carry: Carry) -> None:
        self.leaves, self.structure = jax.tree.flatten(carry)

    def _first_state(self, objective: Objective, trainable: list[Any]) -> Any:
        trainable, optimizer = list(map(in_device_memory, trainable)), objective.optimizer
        leaves, tree = jax.tree.flatten(optimizer.examine(trainable, optimizer.init(trainable)))
        # Any leaf may be an array that the caller keeps, such as an anchor or a saved momentum.
        # They are copied one at a time, so that the state is never held twice.
        for i in range(len(leaves)):
            leaves[i] = self._placement.copy_in(leaves[i])
            if leaves[i].nbytes > _LARGE_BYTES:
                leaves[i].block_until_ready()
        return tree.unflatten(leaves)

    def _start_from(self, given: dict[Name, Any]) -> None:
        if problem := type_difference(named_leaves("opt_state", self.carry.opt_state), given):
            raise InvalidArgumentError(
                f"opt_state does not fit tx and params: {problem}. Pass the state of the same "
                "optimizer for the same model, or leave it out."
            )
        for name, leaf in given.items():
            refuse_masked(leaf, "/".join(name))
        self.load(given)

    def thaw(self, numbers: Iterable[int]) -> None:
        """Carry copies of these frozen arrays from now on."""
        with self._placement.active():
            copies = {i: self._placement.copy_in(self.frozen.pop(i)) for i in numbers}
        self.carry = self.carry._replace(rest=self.carry.rest | copies)

    def carried(self) -> Numbered:
        """The model's arrays that are not frozen."""
        carry = self.carry
        return self._model.numbered(carry.trainable) | carry.rest

    def named(self, with_opt_state: bool = True) -> dict[Name, Any]:
        """Those arrays and the optimizer's, by name."""
        arrays = {self._model.names[i]: array for i, array in self.carried().items()}
        return arrays | named_leaves("opt_state", self.carry.opt_state if with_opt_state else None)

    def load(self, arrays: dict[Name, Any], step: int | None = None) -> None:
        """Replace arrays by copies of these. Each old one is freed first."""
        self.thaw([i for i in self.frozen if self._model.names[i] in arrays])
        new = {id(old): arrays[name] for name, old in self.named().items() if name in arrays}
        if step is not None:
            new[id(self.carry.step)] = np.int32(step)

        def replace(old: jax.Array) -> jax.Array:
            value, sharding = (
                with_type_of(old, new[id(old)]),
                old.sharding if old.committed else None,
            )
            old.delete()
            return put(value, sharding)

        self.leaves = [replace(old) if id(old) in new else old for old in self.leaves]

    def hand_over(self, kept: Any) -> None:
        """Give up the arrays in the tree `kept`, so that `release` spares them."""
        ids = set(map(id, jax.tree.leaves(kept)))
        self.leaves = [None if id(array) in ids else array for array in self.leaves]

    def release(self) -> None:
        """Free every array that we made, whatever still refers to it."""
        for array in self.leaves:
            if array is not None and not array.is_deleted():
                array.delete()
        self.frozen.clear()
