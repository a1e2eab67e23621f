"""What leaves a fit: copies for checkpoints and callbacks, and the result."""

import logging
from typing import Any

import jax
import numpy as np

from safetrain._jax import originals
from safetrain._training.carried import all_finite
from safetrain._training.device_state import DeviceState
from safetrain._training.history import History, Progress
from safetrain._training.model import Model, Name, Numbered, named_leaves
from safetrain._training.placement import Placement, host_copy, host_view, to_host, with_type_of
from safetrain._training.result import FitResult

HostArrays = dict[Name, np.ndarray]

_all_finite = originals.jit(all_finite)
_log = logging.getLogger("safetrain.fit")


class Outcome:
    """Views of a fit's state, in the user's form. Frozen arrays are shared, and never copied.

    Args:
        initial: The caller's own arrays.
    """

    def __init__(
        self, model: Model, initial: Numbered, state: DeviceState, placement: Placement
    ) -> None:
        self._model, self._initial, self._state, self._placement = model, initial, state, placement

    def has_overflowed(self) -> bool:
        """Whether a trained element is not finite, unless it began so, as a mask's -inf does."""
        trained = self._state.carry.trainable
        if _all_finite(trained):
            return False
        for i, array in self._model.numbered(trained).items():
            now, first = host_view(array), host_view(self._initial[i])
            if not (np.isfinite(now) | (now == first) | np.isnan(first)).all():
                return True
        return False

    def snapshot(self, with_opt_state: bool, known: HostArrays | None = None) -> HostArrays:
        """Host copies of all that changes. Those that are `known` are not made again."""
        known = known or {}
        named = self._state.named(with_opt_state)
        return {name: known[name] if name in known else host_copy(x) for name, x in named.items()}

    def copies(self, with_opt_state: bool) -> tuple[Any, Any, Any]:
        """`params`, `model_state` and `opt_state`. The next step consumes the originals."""
        state, placement = self._state, self._placement
        own = state.carried(), state.carry.opt_state if with_opt_state else None
        (carried, opt_state), frozen = placement.on_given_mesh(
            (placement.copy_in(own), state.frozen)
        )
        return *self._model.join(carried, frozen), opt_state

    def last_good(self, arrays: HostArrays, history: History, steps: int) -> FitResult:
        """What `arrays` lacks is as it was at the start."""
        frozen = {i: self._initial[i] for i in self._state.frozen}
        params, model_state, opt_state = self._on_host(arrays, frozen)
        return FitResult(params, history, model_state, steps, opt_state=opt_state)

    def result(
        self, progress: Progress, best: HostArrays | None, keep_opt_state: bool, on_host: bool
    ) -> FitResult:
        """From `best`, or else from the present state, which gives up the arrays in it."""
        state = self._state
        if keep_opt_state and best is not None and not best.keys() >= state.named().keys():
            _log.warning("The best entry was saved without keep_opt_state, so opt_state is None.")
            keep_opt_state = False
        if on_host:
            params, model_state, opt_state = self._on_host(
                best or self.snapshot(keep_opt_state), {}
            )
        else:
            state.load(best or {})
            kept = state.carried(), state.carry.opt_state if keep_opt_state else None
            state.hand_over(kept)
            carried, opt_state, frozen = self._placement.on_given_mesh((*kept, state.frozen))
            params, model_state = self._model.join(carried, frozen)
        return FitResult(
            params=params,
            history=progress.history,
            model_state=model_state,
            steps=progress.steps,
            best_epoch=progress.best_epoch,
            opt_state=opt_state if keep_opt_state else None,
        )

    def _on_host(self, arrays: HostArrays, shared: Numbered) -> tuple[Any, Any, Any]:
        """`params`, `model_state` and `opt_state`, which is None unless `arrays` has it."""

        def fetch(i: int, name: Name) -> Any:
            if name in arrays:
                return with_type_of(self._initial[i], arrays[name])
            return shared[i] if i in shared else to_host(self._initial[i])

        numbered = {i: fetch(i, name) for i, name in enumerate(self._model.names)}
        form, opt_state = self._state.carry.opt_state, None
        if (named := named_leaves("opt_state", form)).keys() <= arrays.keys():
            leaves = [with_type_of(like, arrays[name]) for name, like in named.items()]
            opt_state = jax.tree.unflatten(jax.tree.structure(form), leaves)
        return *self._model.join(numbered), opt_state
