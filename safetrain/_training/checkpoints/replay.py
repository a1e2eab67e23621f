"""Bring the data of a resumed run to where an unbroken run would have it.

A loader's passes may differ, as those of a seeded shuffle do. Unless it can be told its position,
the only way to its fourth pass leads through the first three.
"""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator

from safetrain._training.checkpoints.directory import Directory
from safetrain._training.checkpoints.format_2 import FORMAT, Checkpoint
from safetrain._training.checkpoints.identity import (
    DATA,
    LOSS,
    VALIDATION_DATA,
    VALIDATION_LOSS,
    FitIdentity,
)
from safetrain._training.chunks import Chunk
from safetrain._training.digests import Digest, of_sample
from safetrain._training.history import Progress
from safetrain._training.loader import LoaderData
from safetrain._training.plan import Plan
from safetrain._training.run import FitRun
from safetrain.errors import CheckpointError

_NOT_REPEATED = "data begins as it did then, but its later batches do not come again"
_MOVED_ON = "an earlier call has read data, which has moved on from the saved step"
_OTHER_BATCHES = "The loader gives other batches than it did. "


def catch_up(
    run: FitRun, directory: Directory, identity: FitIdentity, saved: Checkpoint, changed: list[str]
) -> str:
    """Move the data of `run`, and check its best entry. Returns what the user should know."""
    data, plan, progress, had_best = run.data, run.plan, run.progress, run.best is not None
    # Format 1 has no digests, and so nothing in it is known to differ.
    alike = {key: saved.digests.get(key, x.value) == x.value for key, x in identity.digests.items()}
    watches_validation = plan.patience is not None and plan.monitor.startswith("val_")
    unproved = {*changed, *identity.doubts()} & {VALIDATION_DATA, VALIDATION_LOSS}
    doubts_best = watches_validation and (bool(unproved) or saved.format < FORMAT)
    validations = _repeat_validations(run, saved, doubts_best, alike[VALIDATION_DATA])

    news = ""
    if isinstance(data, LoaderData):
        was_read = data.left_by == directory.name
        news = _Replay(data, progress, plan, directory, alike[DATA], was_read, validations).go()
        if was_read and DATA in saved.digests:  # The batch that it began with is not its first.
            identity.digests[DATA] = Digest(saved.digests[DATA])
    elif progress.step_in_epoch >= data.steps:
        progress.step_in_epoch = 0
    collections.deque(validations, maxlen=0)  # Those that no replay has come to.

    needs_more = plan.steps is not None and not progress.lacks_entry()
    if isinstance(data, LoaderData) and data.is_one_shot and needs_more and data.peek() is None:
        raise directory.refusal(
            f"data has no batch beyond the {progress.steps} steps that were taken, and a "
            "stream cannot be proved to be the one that they were taken on",
            "Read the result with load_checkpoint, pass a longer stream, or choose another "
            "directory to train anew.",
        )
    if had_best and not watches_validation and {DATA, LOSS} & {*changed}:
        run.forget_best()
    if had_best and run.best is None:
        news += "The best entry was measured on other data or by another loss, and is forgotten. "
    return news


def _repeat_validations(
    run: FitRun, saved: Checkpoint, doubts_best: bool, begins_alike: bool
) -> Iterator[None]:
    """Move the validation data past one entry of the history at each `next`.

    With `doubts_best`, the best entry is forgotten unless its weights measure the same again.
    """
    for entry in range(run.progress.entries):
        if doubts_best and entry == run.progress.best_epoch:
            if not _best_measures_the_same(run, saved, entry):
                run.forget_best()
        elif isinstance(run.validation, LoaderData) and begins_alike:
            run.validation.skip_pass()
        yield


def _best_measures_the_same(run: FitRun, saved: Checkpoint, entry: int) -> bool:
    """Validate the best entry's weights again. That works where no digest can be compared."""
    assert run.best is not None
    progress, monitor, latest = run.progress, run.plan.monitor, saved.latest()
    best = {name: array for name, array in run.best.items() if name[0] != "opt_state"}
    run.state.load(best, progress.best_step)
    measured = run.validate()
    run.state.load({name: latest[name] for name in best}, progress.steps)
    return math.isclose(measured[monitor], progress.history[monitor][entry], rel_tol=1e-4)


@dataclasses.dataclass
class _Replay:
    """Moves the loader of the training data to `progress`.

    Attributes:
        begins_alike: Whether the loader has the length and first batch that the checkpoint records.
        was_read: Whether an earlier call for this directory has read the same loader object.
        validations: Advanced wherever the saved run was validated, since the two loaders may draw
            from one random generator.
    """

    data: LoaderData
    progress: Progress
    plan: Plan
    directory: Directory
    begins_alike: bool
    was_read: bool
    validations: Iterator[None]

    def go(self) -> str:
        """Take the cheapest way that works. Returns what the user should know about it."""
        data, progress, step = self.data, self.progress, self.progress.step_in_epoch
        if not self.begins_alike and not self.was_read:
            progress.loader_from, progress.first_pass_end = progress.epoch, None
        # Grain refuses a position in other data.
        with contextlib.nullcontext() if self.begins_alike else contextlib.suppress(Exception):
            if self._seek():
                return "The loader is back at its saved position. "
        if self.was_read and data.left_at == progress.steps and (data.is_one_shot or not step):
            data.stand_at(step)
            return "The loader is read on from where it stands. "
        if data.is_list:
            _skip(data.chunks(step))
            return ""
        if self.begins_alike:
            return self._read_again()
        if self.was_read:
            raise self._refusal(_MOVED_ON)
        if data.is_one_shot and self.plan.steps is not None:
            progress.step_in_epoch = 0
            return "The stream is read from where it stands. "
        progress.last_batch = _digest(_skip(data.chunks(step)))
        return _OTHER_BATCHES

    def _seek(self) -> bool:
        """Set the loader to its saved position, if it can be told one."""
        data, progress, step = self.data, self.progress, self.progress.step_in_epoch
        if progress.position_step is None and data.may_rewind_early:
            return False  # Formats 1 and 2 could record the start of the next pass by mistake.
        marked = step if progress.position_step is None else progress.position_step
        passes = progress.epoch - progress.loader_from if self.begins_alike else 0
        if not data.seek(progress.position, passes, marked):
            return False
        _skip(data.chunks(step - marked))
        return True

    def _read_again(self) -> str:
        """Read all that the run has read, and see whether it ends in the same batches."""
        data, progress, eval_every = self.data, self.progress, self.plan.eval_every
        steps, last, first_pass_end = 0, None, None
        for epoch in range(progress.loader_from, progress.epoch + 1):
            for chunk in data.chunks(None if epoch < progress.epoch else progress.step_in_epoch):
                steps, last = steps + 1, chunk
                if eval_every is not None and steps % eval_every == 0:
                    next(self.validations, None)
            if epoch < progress.epoch:
                first_pass_end = _digest(last) if first_pass_end is None else first_pass_end
                if eval_every is None:
                    next(self.validations, None)
        if last is None or progress.last_batch in (None, _digest(last)):
            if progress.next_batch is not None and progress.next_batch != of_sample(data.peek()):
                raise self._refusal(_NOT_REPEATED)
            progress.first_pass_end = first_pass_end
            return f"The loader's batches for {steps} steps were read again and skipped. "
        is_same_loader = first_pass_end is not None and first_pass_end == progress.first_pass_end
        if self.was_read or is_same_loader:
            raise self._refusal(_NOT_REPEATED)
        progress.first_pass_end, progress.last_batch = first_pass_end, _digest(last)
        return _OTHER_BATCHES

    def _refusal(self, reason: str) -> CheckpointError:
        return self.directory.refusal(
            f"the run cannot go on as an unbroken one would, because {reason}",
            "Build the loader anew, as it was at the start. If other code changes it during the "
            "run, as a callback may, give it get_state and set_state. To go on with other batches, "
            "pass what load_checkpoint gives to a fit in another directory.",
        )


def _skip(chunks: Iterable[Chunk]) -> Chunk | None:
    """Read `chunks`, and return the last."""
    return next(iter(collections.deque(chunks, maxlen=1)), None)


def _digest(chunk: Chunk | None) -> int | None:
    return None if chunk is None else of_sample(chunk.groups)
