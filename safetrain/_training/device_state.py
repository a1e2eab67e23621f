"""The arrays that a fit has on the devices, and the ways in which they leave it."""

from collections.abc import Iterable, Mapping

import jax
import numpy as np
from jax.typing import ArrayLike

from safetrain._jax import originals
from safetrain._support import check_count, committed_sharding, refuse_masked
from safetrain._training.carried import all_finite
from safetrain._training.model import (
    ArrayName,
    HostArrays,
    Model,
    Numbered,
    named_leaves,
    type_difference,
)
from safetrain._training.objective import Carry
from safetrain._training.optimizer import TracedOptimizer
from safetrain._training.placement import (
    Placement,
    host_copy,
    host_view,
    in_device_memory,
    place,
    put,
    with_type_of,
)
from safetrain._types import OptaxOptimizer, PyTree
from safetrain.errors import InvalidArgumentError

UserTrees = tuple[PyTree, PyTree, PyTree]
"""`params`, `model_state` and `opt_state`, in the form that the user knows them in."""

_LARGE_BYTES = 1 << 20
_all_finite = originals.jit(all_finite)


class DeviceState:
    """Owns the state of a fit, from step 0 on.

    Args:
        initial: The caller's own arrays.
        opt_state: A state to start from, in place of the optimizer's first.

    Attributes:
        leaves: The leaves of the carry, which each step donates. All are in buffers that we made.
        structure: The structure of the carry.
        frozen: Arrays that may be the caller's, and so are never donated or deleted.
        optimizer: `tx`, traced for this state.
    """

    def __init__(
        self,
        model: Model,
        initial: Numbered,
        placement: Placement,
        tx: OptaxOptimizer,
        seed: int,
        opt_state: PyTree = None,
    ) -> None:
        check_count("seed", seed, least=0)
        self.model, self.initial, self.placement = model, initial, placement
        key_data = np.asarray(jax.random.key_data(jax.random.key(seed)))
        elsewhere = {*model.trained, *model.frozen}
        with placement.active():
            tied = {id(initial[i]): initial[i] for i in model.frozen}
            placed = {key: place(x, placement.sharding_for(x)) for key, x in tied.items()}
            self.frozen = {i: placed[id(initial[i])] for i in model.frozen}
            trainable = placement.copy_in([initial[i] for i in model.trained])
            rest = placement.copy_in({i: x for i, x in initial.items() if i not in elsewhere})
            counters = placement.copy_in((np.int32(0), key_data))
            self.optimizer, first = self._start_optimizer(tx, trainable)
            self.carry = Carry(trainable, rest, first, *counters)
        if opt_state is not None:
            self._start_from(named_leaves("opt_state", opt_state))

    @property
    def carry(self) -> Carry:
        return self.structure.unflatten(self.leaves)

    @carry.setter
    def carry(self, carry: Carry) -> None:
        self.leaves, self.structure = jax.tree.flatten(carry)

    def _start_optimizer(
        self, tx: OptaxOptimizer, trainable: list[jax.Array]
    ) -> tuple[TracedOptimizer, PyTree]:
        trainable = list(map(in_device_memory, trainable))
        state = tx.init(self.model.tree.unflatten(trainable))
        optimizer = TracedOptimizer(tx, self.model.tree, trainable, state)
        leaves, tree = jax.tree.flatten(optimizer.as_after_a_step(state))
        del state
        # Any leaf may be an array that the caller keeps, such as an anchor or a saved momentum.
        # They are copied one at a time, so that the state is never held twice.
        for i in range(len(leaves)):
            leaves[i] = self.placement.copy_in(leaves[i])
            if leaves[i].nbytes > _LARGE_BYTES:
                leaves[i].block_until_ready()
        return optimizer, tree.unflatten(leaves)

    def _start_from(self, given: dict[ArrayName, jax.Array]) -> None:
        if problem := type_difference(named_leaves("opt_state", self.carry.opt_state), given):
            raise InvalidArgumentError(
                f"opt_state does not fit tx and params: {problem}. Pass the state of the same "
                "optimizer for the same model, or leave it out."
            )
        for name, leaf in given.items():
            refuse_masked(leaf, "/".join(name))
        self.load(given)

    def thaw(self, numbers: Iterable[int]) -> None:
        """Move copies of the frozen arrays of those `numbers` into the carry."""
        with self.placement.active():
            copies = {i: self.placement.copy_in(self.frozen.pop(i)) for i in numbers}
        self.carry = self.carry._replace(rest=self.carry.rest | copies)

    def named(self, with_opt_state: bool = True) -> dict[ArrayName, jax.Array]:
        """The model's arrays that are not frozen, and the optimizer's, by name."""
        carried, opt_state = self._changing(with_opt_state)
        arrays = {self.model.names[i]: array for i, array in carried.items()}
        return arrays | named_leaves("opt_state", opt_state)

    def load(self, arrays: Mapping[ArrayName, ArrayLike], step: int | None = None) -> None:
        """Replace the arrays of these names by copies of `arrays`. Each old one is freed first."""
        self.thaw([i for i in self.frozen if self.model.names[i] in arrays])
        new = {id(old): arrays[name] for name, old in self.named().items() if name in arrays}
        if step is not None:
            new[id(self.carry.step)] = np.int32(step)

        def replace(old: jax.Array) -> jax.Array:
            value, sharding = with_type_of(old, new[id(old)]), committed_sharding(old)
            old.delete()
            return put(value, sharding)

        self.leaves = [replace(old) if id(old) in new else old for old in self.leaves]

    def optimizer_absorbs_nans(self) -> bool:
        with self.placement.active():
            trainable = list(map(in_device_memory, self.carry.trainable))
            return self.optimizer.absorbs_nans(trainable, self.carry.opt_state)

    def has_overflowed(self) -> bool:
        """Whether a trained element is not finite, unless it began so, as a mask's -inf does."""
        trained = self.carry.trainable
        if _all_finite(trained):
            return False
        for i, array in self.model.numbered(trained).items():
            now, first = host_view(array), host_view(self.initial[i])
            if not (np.isfinite(now) | (now == first) | np.isnan(first)).all():
                return True
        return False

    def snapshot(self, with_opt_state: bool, known: HostArrays | None = None) -> HostArrays:
        """Host copies of all that changes. A copy that is among the `known` is not made again."""
        known, named = known or {}, self.named(with_opt_state)
        return {name: known[name] if name in known else host_copy(x) for name, x in named.items()}

    def on_host(self, snapshot: HostArrays, share_frozen: bool = False) -> UserTrees:
        """`snapshot` for the user. What it lacks of the model is as it was at the start."""

        def fetch(i: int, name: ArrayName) -> ArrayLike:
            first = self.initial[i]
            if share_frozen and i in self.frozen and name not in snapshot:
                return first
            return with_type_of(first, snapshot[name] if name in snapshot else host_copy(first))

        arrays = {i: fetch(i, name) for i, name in enumerate(self.model.names)}
        template, opt_state = self.carry.opt_state, None
        if (named := named_leaves("opt_state", template)).keys() <= snapshot.keys():
            leaves = [with_type_of(x, snapshot[name]) for name, x in named.items()]
            opt_state = jax.tree.unflatten(jax.tree.structure(template), leaves)
        return *self.model.join(arrays), opt_state

    def copies(self, with_opt_state: bool) -> UserTrees:
        """The state for the user, in copies, since the next step consumes the originals."""
        return self._for_user(*self.placement.copy_in(self._changing(with_opt_state)))

    def hand_over(self, with_opt_state: bool) -> UserTrees:
        """The state for the user, in its own arrays. After this, only `release` may be called."""
        kept = self._changing(with_opt_state)
        ids = set(map(id, jax.tree.leaves(kept)))
        self.leaves = [array for array in self.leaves if id(array) not in ids]
        return self._for_user(*kept)

    def release(self) -> None:
        """Free every array that we made and did not hand over, whatever still refers to it."""
        for array in self.leaves:
            if not array.is_deleted():
                array.delete()
        self.frozen.clear()

    def _changing(self, with_opt_state: bool) -> tuple[Numbered, PyTree]:
        """The model's arrays that are not frozen, and the optimizer's state or None."""
        carry = self.carry
        carried = self.model.numbered(carry.trainable) | carry.rest
        return carried, carry.opt_state if with_opt_state else None

    def _for_user(self, carried: Numbered, opt_state: PyTree) -> UserTrees:
        """Frozen arrays are shared with the user, and never copied."""
        carried, opt_state, frozen = self.placement.on_given_mesh((carried, opt_state, self.frozen))
        return *self.model.join(carried, frozen), opt_state
