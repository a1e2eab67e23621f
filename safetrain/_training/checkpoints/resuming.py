"""When a call may go on from a checkpoint, or return it. What is not proved equal is unequal."""

import logging
from typing import TYPE_CHECKING

from safetrain._support import difference
from safetrain._training.checkpoints import replay
from safetrain._training.checkpoints.format_2 import FORMAT, Checkpoint, Entry
from safetrain._training.checkpoints.identity import PATIENCE, START, UNTRAINED
from safetrain._training.checkpoints.saving import Checkpoints
from safetrain._training.model import type_difference

if TYPE_CHECKING:
    from safetrain._training.run import Run

_log = logging.getLogger("safetrain.fit")
_REPEAT = "Repeat the call that wrote it, or choose another directory."
_IF_FINISHED = (
    "Read its result with load_checkpoint, go on from it with more epochs or steps (or more "
    "patience, if that ended it), or choose another directory to train anew."
)


def resume(run: "Run", checkpoints: Checkpoints) -> None:
    """Bring `run` to the newest checkpoint, if there is one. Raises if it is another run's."""
    directory, identity, plan = checkpoints.directory, checkpoints.identity, run.plan
    if (saved := checkpoints.newest()) is None:
        checkpoints.prepare()
        return
    progress, arrays = saved.progress, saved.latest()
    changed, doubts = identity.differences(saved.digests), identity.doubts()
    if saved.format < FORMAT:
        changed, doubts = [], {"call": f"format {saved.format} records too little of it"}
    _refuse_another_run(run, checkpoints, saved, changed)

    for name, label in identity.injected.items():
        if saved.digests.get(label) != identity.digests[label].value:
            del arrays[name]  # Such as a new learning rate, which the saved one would replace.
    run.state.load(arrays, progress.steps)
    run.progress, run.best = progress, saved.best()
    if run.best is not None and not plan.keep_opt_state:
        run.best = {name: x for name, x in run.best.items() if name[0] != "opt_state"}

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
            doubts["callback"] = "it stopped the run, and now would not"
            progress.stopped = plan.length
    if progress.length == plan.length and progress.lacks_entry():
        doubts = {}  # It was interrupted in its last validation, and has never been returned.

    if plan.is_finished(progress) and (changed or doubts):
        reasons = [f"which differs in the {', the '.join(changed)}"] if changed else []
        reasons += [f"and the {name} cannot be compared: {why}" for name, why in doubts.items()]
        raise directory.refusal(", ".join(["it is of a finished run", *reasons]), _IF_FINISHED)
    if plan.is_finished(progress) and not progress.lacks_entry():
        news = "It is finished, so nothing is trained."
    else:
        checkpoints.prepare()
        news = replay.catch_up(run, checkpoints, saved, changed)
        news += f"Changed since then: the {', the '.join(changed)}." if changed else ""
    message = f"Resuming from {directory.current}, after step {progress.steps}. {news}"
    _log.warning("%s", message.strip())


def _refuse_another_run(
    run: "Run", checkpoints: Checkpoints, saved: Checkpoint, changed: list[str]
) -> None:
    """Refuse what no further training could make this call's."""
    identity, refusal = checkpoints.identity, checkpoints.directory.refusal
    given, arrays, best = run.state.named(), saved.latest(), saved.best()
    if saved.format > 1 and saved.frozen.keys() != identity.frozen.keys():
        raise refusal("it is of another model or another wrt: it froze other arrays", _REPEAT)
    if problem := type_difference(identity.frozen | given, saved.frozen | arrays):
        raise refusal(f"it is of another model or optimizer, in which {problem}", _REPEAT)
    if problem := difference(identity.settings, saved.settings):
        raise refusal(f"it is of a run in which {problem}", _REPEAT)
    if problem := run.plan.passed_by(saved.progress):
        raise refusal(problem, "Raise that, or choose another directory.")

    fixed = {
        name: (identity.frozen[name], x) for name, x in saved.frozen.items() if name not in arrays
    }
    if UNTRAINED in changed or saved.format < FORMAT:
        fixed |= {
            name: (Entry.of(given[name]), Entry.of(arrays[name])) for name in identity.constants
        }
    for name, (now, then) in fixed.items():
        if now != then:
            raise refusal(
                f"it was trained with other values of {'/'.join(name)}, which is frozen or never "
                "trained",
                "Pass the same values, which load_checkpoint gives, or choose another directory.",
            )
    # The same length from another start is the next seed of a sweep, and no restart.
    is_sibling = START in changed and not run.plan.is_longer_than(saved.progress)
    if is_sibling and not run.plan.is_finished(saved.progress):
        trained = [(name, Entry.of(given[name])) for name in identity.trained]
        if not any(
            all(x == Entry.of(own[name]) for name, x in trained) for own in (arrays, best) if own
        ):
            raise refusal(
                f"it is of an unfinished run, which differs in the {START}",
                "To go on from it, pass its own starting weights, or those that load_checkpoint "
                "gives, or ask for more epochs or steps. To train anew, choose another directory.",
            )
