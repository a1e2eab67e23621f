"""The checkpoints of one run: what they record, and when another call may go on from them."""

import contextlib
import copy
import logging
import os
from typing import Any

import jax

from safetrain._support import difference, type_name
from safetrain._training.checkpoints import format_1
from safetrain._training.checkpoints.directory import Directory
from safetrain._training.checkpoints.format_2 import Checkpoint, Entry
from safetrain._training.data import Data
from safetrain._training.device_state import DeviceState
from safetrain._training.digests import of_array, of_jaxprs
from safetrain._training.history import Progress
from safetrain._training.loader import Loader
from safetrain._training.model import Model, Name, Numbered, type_difference
from safetrain._training.objective import Objective
from safetrain._training.outcome import HostArrays
from safetrain._training.placement import in_device_memory
from safetrain._training.plan import Plan

_log = logging.getLogger("safetrain.fit")
_REPEAT = "Repeat the call that wrote it, or choose another directory."


class Checkpoints:
    """Saves a run, and resumes it.

    Args:
        initial: The caller's own arrays.
        settings: What must not change between the parts of a run, for it to equal an unbroken one.
        digests: From `digests_of`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Model,
        initial: Numbered,
        state: DeviceState,
        settings: dict[str, Any],
        digests: dict[str, Any],
    ) -> None:
        self.directory = Directory(path, "checkpoint_dir")
        self._model, self._initial, self._state = model, initial, state
        self._settings, self._digests = settings, digests
        self._frozen = {model.names[i]: Entry.of(array) for i, array in state.frozen.items()}

    def save(self, arrays: HostArrays, best: HostArrays | None, progress: Progress) -> None:
        if best is not None and not progress.is_at_best():
            arrays = arrays | {("best", *name): array for name, array in best.items()}
        self.directory.save(
            Checkpoint(arrays, self._frozen, copy.deepcopy(progress), self._settings, self._digests)
        )

    def newest(self) -> Checkpoint | None:
        saved = self.directory.newest()
        if saved is not None and saved.format == 1:
            opt_state = [name for name in self._state.named() if name[0] == "opt_state"]
            format_1.rename(saved, self._model, self._initial, opt_state)
        return saved

    def resume(self, plan: Plan, data: Data) -> tuple[Progress, HostArrays | None]:
        """Bring the state and `data` to the newest checkpoint. Returns its progress and best."""
        frozen = {self._model.names[i]: array for i, array in self._state.frozen.items()}
        saved = self.newest()
        changed = [] if saved is None else self._check(saved, plan, data)
        if saved is None or not plan.is_finished(saved.progress):
            self.directory.prepare(frozen, self._frozen)
        if saved is None:
            return Progress(), None
        progress, arrays = saved.progress, saved.latest()
        if plan.is_finished(progress):
            news = "It is finished, so nothing is trained."
        else:
            news = _move_to(progress, data, plan, "data" in changed)
            if changed:
                news += f"Changed since then: the {', the '.join(changed)}."
            if "optimizer" in changed or saved.format == 1:
                # `inject_hyperparams` keeps its numbers in the state, where the old would win.
                arrays = {name: x for name, x in arrays.items() if not _is_hyperparameter(name)}
        message = f"Resuming from {self.directory.current}, after step {progress.steps}. {news}"
        _log.warning("%s", message.strip())
        self._state.load(arrays, progress.steps)
        best = saved.best()
        if best is not None and not plan.keep_opt_state:
            best = {name: x for name, x in best.items() if name[0] != "opt_state"}
        return progress, best

    def _check(self, saved: Checkpoint, plan: Plan, data: Data) -> list[str]:
        """Refuse a checkpoint that is not this run's. Returns what has changed, and may."""
        refusal, arrays = self.directory.refusal, saved.latest()
        if saved.format > 1 and saved.frozen.keys() != self._frozen.keys():
            raise refusal("it is of another model or another wrt: it froze other arrays", _REPEAT)
        if problem := type_difference(self._frozen | self._state.named(), saved.frozen | arrays):
            raise refusal(f"it is of another model or optimizer, in which {problem}", _REPEAT)
        if problem := difference(self._settings, saved.settings):
            raise refusal(f"it is of a run in which {problem}", _REPEAT)
        for name, entry in saved.frozen.items():
            if name not in arrays and entry != self._frozen[name]:
                raise refusal(
                    f"it was trained with other values of {'/'.join(name)}, which is frozen",
                    "Pass the same frozen weights, which load_checkpoint gives, or choose "
                    "another directory.",
                )
        if problem := plan.passed_by(saved.progress):
            raise refusal(problem, "Raise that, or choose another directory.")
        position = saved.progress.position
        if isinstance(data, Loader) and position is not None and data.opened_at == position:
            # An iterator that has gone on from the last call. Its first batch is a later one.
            self._digests |= {name: saved.digests[name] for name in ("data", "batch")}
        changed = [name for name, old in saved.digests.items() if old != self._digests[name]]
        if "batch" in changed:  # Another shape gives another trace of the same function.
            changed = [name for name in changed if name not in ("batch", "loss function")]
        if changed and plan.is_finished(saved.progress):
            raise refusal(
                f"it is of a finished run, which differs in the {', the '.join(changed)}",
                "Choose another directory to train anew, ask for more epochs or steps to go on "
                "from it, or read it with load_checkpoint. Functions are compared by their traces, "
                "which another version or setting of JAX can change too, and a loader by its "
                "length and first batch, so give one that shuffles a seed.",
            )
        return changed


def digests_of(
    objective: Objective,
    state: DeviceState,
    data: Data,
    validation: Data | None,
    was_given_opt_state: bool,
) -> dict[str, Any]:
    """What tells this run from others of the same shapes. Only a trace can speak for a function."""
    carry, optimizer, batch = state.carry, objective.optimizer, data.first_batch()
    init = optimizer.trace_init(list(map(in_device_memory, carry.trainable)))
    of_optimizer = of_jaxprs(*filter(None, (optimizer.trace, init)))
    if was_given_opt_state:  # It may hold another injected rate.
        for leaf in jax.tree.leaves(carry.opt_state):
            of_optimizer = of_array(leaf, of_optimizer)
    return {
        "data": data.digest(),
        "number of examples": data.examples,
        "validation data": validation and validation.digest(),
        "optimizer": of_optimizer,
        "loss function": of_jaxprs(objective.trace_gradient(carry, state.frozen, batch)),
        "batch": [type_name(leaf) for leaf in jax.tree.leaves(batch)],
    }


def _move_to(progress: Progress, data: Data, plan: Plan, is_other_data: bool) -> str:
    """Find the place in `data` to go on from. Returns what the user should know about it."""
    if not isinstance(data, Loader):
        if progress.step_in_epoch >= data.steps:
            progress.step_in_epoch = 0
        return ""
    # Grain refuses a position in other data.
    with contextlib.suppress(Exception) if is_other_data else contextlib.nullcontext():
        if progress.position is not None and data.seek(progress.position, progress.step_in_epoch):
            return "The loader is back at its saved position. "
    if is_other_data and data.is_one_shot and plan.steps is not None:
        progress.step_in_epoch = 0
        return "The stream is read from where it stands. "
    if progress.step_in_epoch:
        return f"The loader's batches for {progress.step_in_epoch} steps are read and skipped. "
    return ""


def _is_hyperparameter(name: Name) -> bool:
    return name[0] == "opt_state" and "hyperparams" in name
