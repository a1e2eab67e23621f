"""What a call of `fit` saves, and when it may go on from a checkpoint or return it.

What is not proved equal is unequal. docs/checkpoints.md has the table of cases.
"""

import contextlib
import copy
import logging
import os

from safetrain._support import difference
from safetrain._training.checkpoints import format_1, replay
from safetrain._training.checkpoints.directory import Directory
from safetrain._training.checkpoints.format_2 import FORMAT, Checkpoint
from safetrain._training.checkpoints.identity import PATIENCE, START, UNTRAINED, FitIdentity
from safetrain._training.device_state import DeviceState
from safetrain._training.digests import ArrayInfo
from safetrain._training.history import Progress
from safetrain._training.loader import LoaderData
from safetrain._training.model import ArrayName, HostArrays, type_difference
from safetrain._training.run import FitRun

_log = logging.getLogger("safetrain.fit")
_REPEAT = "Repeat the call that wrote it, or choose another directory."
_IF_FINISHED = (
    "Read its result with load_checkpoint, go on from it with more epochs or steps (or more "
    "patience, if that ended it), or choose another directory to train anew."
)


class Checkpoints:
    """The checkpoints of one call of `fit`, whose `state` has not taken a step yet."""

    def __init__(
        self, path: str | os.PathLike[str], identity: FitIdentity, state: DeviceState
    ) -> None:
        self.directory, self.identity = Directory(path, "checkpoint_dir"), identity
        self._state = state
        self._frozen = {state.model.names[i]: array for i, array in state.frozen.items()}

    def open_for(self, run: FitRun, stack: contextlib.ExitStack) -> None:
        """Hold the directory until `stack` closes, and bring `run` to its newest checkpoint."""
        directory = self.directory
        stack.callback(directory.close)
        if isinstance(run.data, LoaderData):
            run.data.leave(directory.name)  # Even a call that is refused has taken a batch.
        directory.claim()
        if (saved := self.newest()) is None:
            self.prepare()
        else:
            _resume(run, self, saved)
        if isinstance(run.data, LoaderData):
            stack.callback(run.data.leave, directory.name, run.progress)

    def prepare(self) -> None:
        """Before the first step, make sure that saves will work."""
        self.directory.prepare(self._frozen, self.identity.frozen)

    def save(self, arrays: HostArrays, best: HostArrays | None, progress: Progress) -> None:
        """Start a save. It takes the dict `arrays`, and empties it once they are written."""
        if best is not None and not progress.is_at_best():
            arrays |= {("best", *name): array for name, array in best.items()}
        identity = self.identity
        digests = {name: digest.value for name, digest in identity.digests.items()}
        self.directory.save(
            Checkpoint(arrays, identity.frozen, copy.deepcopy(progress), identity.settings, digests)
        )

    def newest(self) -> Checkpoint | None:
        saved, state = self.directory.newest(), self._state
        if saved is not None and saved.format == 1:
            opt_state = [name for name in state.named() if name[0] == "opt_state"]
            format_1.rename(saved, state.model, state.initial, opt_state)
        return saved


def _resume(run: FitRun, checkpoints: Checkpoints, saved: Checkpoint) -> None:
    """Bring `run` to `saved`. Raises if that is, or may be, another run's checkpoint."""
    directory, identity, progress = checkpoints.directory, checkpoints.identity, saved.progress
    changed, doubts = identity.differences(saved.digests), identity.doubts()
    if saved.format < FORMAT:
        changed, doubts = [], {"call": f"format {saved.format} records too little of it"}
    _refuse_another_run(run, checkpoints, saved, changed)
    _restore(run, identity, saved)
    doubts |= _reconsider_the_end(run, changed)
    if progress.length == run.plan.length and progress.lacks_entry():
        doubts = {}  # The run was interrupted in its last validation, and has never been returned.

    is_finished = run.plan.is_finished(progress)
    if is_finished and (changed or doubts):
        reasons = [f"which differs in the {', the '.join(changed)}"] if changed else []
        reasons += [f"and the {name} cannot be compared: {why}" for name, why in doubts.items()]
        raise directory.refusal(", ".join(["it is of a finished run", *reasons]), _IF_FINISHED)
    if is_finished and not progress.lacks_entry():
        news = "It is finished, so nothing is trained."
    else:
        checkpoints.prepare()
        news = replay.catch_up(run, directory, identity, saved, changed)
        news += f"Changed since then: the {', the '.join(changed)}." if changed else ""
    message = f"Resuming from {directory.current}, after step {progress.steps}. {news}"
    _log.warning("%s", message.strip())


def _restore(run: FitRun, identity: FitIdentity, saved: Checkpoint) -> None:
    """Give `run` the saved arrays, progress and best entry."""
    arrays = saved.latest()
    for name, label in identity.injected.items():
        if saved.digests.get(label) != identity.digests[label].value:
            del arrays[name]  # Such as a new learning rate, which the saved one would replace.
    run.state.load(arrays, saved.progress.steps)
    run.progress, run.best = saved.progress, saved.best()
    if run.best is not None and not run.plan.keep_opt_state:
        run.best = {name: x for name, x in run.best.items() if name[0] != "opt_state"}


def _reconsider_the_end(run: FitRun, changed: list[str]) -> dict[str, str]:
    """If patience, a stream or the callback ended the saved run, see whether it still does.

    Returns:
        A doubt about the callback, if that has changed its answer.
    """
    plan, progress = run.plan, run.progress
    is_longer = plan.is_longer_than(progress)
    if is_longer and {*changed} - {START, PATIENCE} and plan.is_out_of_patience(progress):
        progress.patience_from = progress.entries
    progress.is_out_of_data &= not is_longer
    ended_anyway = plan.is_reached(progress) or plan.is_out_of_patience(progress)
    if progress.is_callback_due:
        run.ask_callback_again()
    elif progress.stopped and not ended_anyway and not (is_longer and changed):
        run.ask_callback_again()
        if plan.callback is not None and not progress.stopped and not is_longer:
            progress.stopped = plan.length
            return {"callback": "it stopped the run, and now would not"}
    return {}


def _refuse_another_run(
    run: FitRun, checkpoints: Checkpoints, saved: Checkpoint, changed: list[str]
) -> None:
    """Refuse a checkpoint that no further training could make this call's."""
    identity, refusal = checkpoints.identity, checkpoints.directory.refusal
    model, given, arrays = run.state.model, run.state.named(), saved.latest()
    if saved.format > 1 and saved.frozen.keys() != identity.frozen.keys():
        raise refusal("it is of another model or another wrt: it froze other arrays", _REPEAT)
    if problem := type_difference(identity.frozen | given, saved.frozen | arrays):
        raise refusal(f"it is of another model or optimizer, in which {problem}", _REPEAT)
    if problem := difference(identity.settings, saved.settings):
        raise refusal(f"it is of a run in which {problem}", _REPEAT)
    if problem := run.plan.passed_by(saved.progress):
        raise refusal(problem, "Raise that, or choose another directory.")

    def is_as_given(stored: HostArrays, name: ArrayName) -> bool:
        return ArrayInfo.of(stored[name]) == ArrayInfo.of(given[name])

    altered = [n for n, x in saved.frozen.items() if n not in arrays and x != identity.frozen[n]]
    if UNTRAINED in changed or saved.format < FORMAT:
        altered += [name for name in identity.constants if not is_as_given(arrays, name)]
    if altered:
        raise refusal(
            f"it was trained with other values of {'/'.join(altered[0])}, which is frozen or never "
            "trained",
            "Pass the same values, which load_checkpoint gives, or choose another directory.",
        )
    # The same length from another start is the next seed of a sweep, and no restart.
    is_sibling = START in changed and not run.plan.is_longer_than(saved.progress)
    if is_sibling and not run.plan.is_finished(saved.progress):
        trained, stages = [model.names[i] for i in model.trained], (arrays, saved.best())
        if not any(all(is_as_given(own, name) for name in trained) for own in stages if own):
            raise refusal(
                f"it is of an unfinished run, which differs in the {START}",
                "To go on from it, pass its own starting weights, or those that load_checkpoint "
                "gives, or ask for more epochs or steps. To train anew, choose another directory.",
            )
