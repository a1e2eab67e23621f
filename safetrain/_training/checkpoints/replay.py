"""Bring the data of a resumed run to where an unbroken run would have it.

A loader's passes may differ, as those of a seeded shuffle do. Unless it can be told its position,
the only way to its fourth pass leads through the first three.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from safetrain._training.checkpoints.format_2 import FORMAT, Checkpoint
from safetrain._training.checkpoints.identity import DATA, LOSS, VALIDATION_DATA, VALIDATION_LOSS
from safetrain._training.checkpoints.saving import Checkpoints
from safetrain._training.chunks import Chunk
from safetrain._training.data import Data
from safetrain._training.digests import Digest, of_sample
from safetrain._training.history import Progress
from safetrain._training.loader import Loader
from safetrain._training.plan import Plan

if TYPE_CHECKING:
    from safetrain._training.run import Run

_NOT_REPEATED = "data begins as it did then, but its later batches do not come again"
_OTHER_BATCHES = "The loader gives other batches than it did. "


class _CannotReplay(Exception):
    """The loader will not give the batches that an unbroken run would get."""


def catch_up(run: "Run", checkpoints: Checkpoints, saved: Checkpoint, changed: list[str]) -> str:
    """Move the data of `run`, and check its best entry. Returns what the user should know."""
    progress, validation, identity = run.progress, run.validation, checkpoints.identity

    def begins_alike(name: str) -> bool:
        """Format 1 has no record of it."""
        value = identity.digests[name].value
        return bool(saved.digests.get(name, value) == value)

    is_best_valid = True
    is_watched = run.plan.stopping is not None and run.plan.stopping.monitor.startswith("val_")
    unproved = {*changed, *identity.doubts()} & {VALIDATION_DATA, VALIDATION_LOSS}
    is_doubted = is_watched and (bool(unproved) or saved.format < FORMAT)
    entries = iter(range(progress.entries))

    def repeat_validation(entry: int | None) -> None:
        nonlocal is_best_valid
        if entry is not None and entry == progress.best_epoch and is_doubted:
            is_best_valid = _best_measures_the_same(run, saved, entry)
        elif entry is not None and isinstance(validation, Loader) and begins_alike(VALIDATION_DATA):
            validation.skip_pass()

    def at_entry() -> None:
        repeat_validation(next(entries, None))

    data = run.data
    was_read = isinstance(data, Loader) and data.left_by == checkpoints.directory.name
    try:
        news = _find_place(data, progress, run.plan, begins_alike(DATA), was_read, at_entry)
    except _CannotReplay as reason:
        raise checkpoints.directory.refusal(
            f"the run cannot go on as an unbroken one would, because {reason}",
            "Build the loader anew, as it was at the start. If other code changes it during the "
            "run, as a callback may, give it get_state and set_state. To go on with other batches, "
            "pass what load_checkpoint gives to a fit in another directory.",
        ) from None
    for entry in entries:
        repeat_validation(entry)
    if isinstance(data, Loader) and data.is_one_shot and run.plan.steps is not None:
        is_over = run.plan.is_finished(progress) or progress.lacks_entry()
        if not is_over and data.peek() is None:
            raise checkpoints.directory.refusal(
                f"data has no batch beyond the {progress.steps} steps that were taken, and a "
                "stream cannot be proved to be the one that they were taken on",
                "Read the result with load_checkpoint, pass a longer stream, or choose another "
                "directory to train anew.",
            )
    if was_read and DATA in saved.digests:
        identity.digests[DATA] = Digest(saved.digests[DATA])  # Its first batch now is a later one.

    if not is_best_valid or (not is_watched and {DATA, LOSS} & {*changed} and run.best is not None):
        progress.forget_best()
        run.best = None
        news += "The best entry was measured on other data or by another loss, and is forgotten. "
    return news


def _best_measures_the_same(run: "Run", saved: Checkpoint, entry: int) -> bool:
    """Validate the best entry's weights again. That works where no digest can be compared."""
    progress, best = run.progress, run.best
    assert best is not None and run.plan.stopping is not None
    best = {name: array for name, array in best.items() if name[0] != "opt_state"}
    run.state.load(best, progress.best_step)
    measured = run.validate()
    latest = saved.latest()
    run.state.load({name: latest[name] for name in best}, progress.steps)
    name = run.plan.stopping.monitor
    return math.isclose(measured[name], progress.history[name][entry], rel_tol=1e-4)


def _find_place(
    data: Data,
    progress: Progress,
    plan: Plan,
    begins_alike: bool,
    was_read: bool,
    at_entry: Callable[[], None],
) -> str:
    """Move `data` to `progress`. Returns what the user should know about that.

    Args:
        begins_alike: Whether a loader has the length and first batch that the checkpoint records.
        was_read: Whether an earlier call for this directory has read the same loader object.
        at_entry: Called where a replayed run was validated, since two loaders may draw from one
            random generator.
    """
    step = progress.step_in_epoch
    if not isinstance(data, Loader):
        progress.step_in_epoch = step if step < data.steps else 0
        return ""
    if not begins_alike and not was_read:
        progress.loader_from, progress.first_pass_end = progress.epoch, None
    # Grain refuses a position in other data.
    with contextlib.nullcontext() if begins_alike else contextlib.suppress(Exception):
        if _seek(data, progress, begins_alike):
            return "The loader is back at its saved position. "
    if was_read and data.left_at == progress.steps and (data.is_one_shot or not step):
        data.stand_at(step)
        return "The loader is read on from where it stands. "
    if data.is_list:
        _last(data.chunks(step))
        return ""
    if begins_alike:
        return _replay(data, progress, plan.eval_every, was_read, at_entry)
    if was_read:
        raise _CannotReplay("an earlier call has read data, which has moved on from the saved step")
    if data.is_one_shot and plan.steps is not None:
        progress.step_in_epoch = 0
        return "The stream is read from where it stands. "
    progress.last_batch = _last(data.chunks(step))
    return _OTHER_BATCHES


def _seek(data: Loader, progress: Progress, begins_alike: bool) -> bool:
    step = progress.step_in_epoch
    marked = step if progress.position_step is None else progress.position_step
    if progress.position_step is None and data.may_rewind_early:
        return False  # Formats 1 and 2 could record the start of the next pass by mistake.
    passes = progress.epoch - progress.loader_from if begins_alike else 0
    if not data.seek(progress.position, passes, marked):
        return False
    _last(data.chunks(step - marked))
    return True


def _replay(
    data: Loader,
    progress: Progress,
    eval_every: int | None,
    was_read: bool,
    at_entry: Callable[[], None],
) -> str:
    """Read all that the run has read, and see whether it ends in the same batches."""
    steps, last, first_pass_end = 0, None, None
    for epoch in range(progress.loader_from, progress.epoch + 1):
        for chunk in data.chunks(None if epoch < progress.epoch else progress.step_in_epoch):
            steps, last = steps + 1, chunk
            if eval_every is not None and steps % eval_every == 0:
                at_entry()
        if epoch < progress.epoch:
            first_pass_end = _digest(last) if first_pass_end is None else first_pass_end
            if eval_every is None:
                at_entry()
    if last is None or progress.last_batch in (None, _digest(last)):
        if progress.next_batch is not None and progress.next_batch != of_sample(data.peek()):
            raise _CannotReplay(_NOT_REPEATED)
        progress.first_pass_end = first_pass_end
        return f"The loader's batches for {steps} steps were read again and skipped. "
    if was_read or (first_pass_end is not None and first_pass_end == progress.first_pass_end):
        raise _CannotReplay(_NOT_REPEATED)
    progress.first_pass_end, progress.last_batch = first_pass_end, _digest(last)
    return _OTHER_BATCHES


def _last(chunks: Iterable[Chunk]) -> int | None:
    """Read `chunks`. Returns the digest of the last."""
    last = collections.deque(chunks, maxlen=1)
    return _digest(last.pop() if last else None)


def _digest(chunk: Chunk | None) -> int | None:
    return None if chunk is None else of_sample(chunk.groups)
