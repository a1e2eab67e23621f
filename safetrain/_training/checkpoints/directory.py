"""The checkpoints in a directory, which may hold the user's own files too."""

import concurrent.futures
import contextlib
import errno
import logging
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import filelock
import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from safetrain._training.checkpoints import folders, format_1, format_2
from safetrain._training.checkpoints.format_2 import Checkpoint
from safetrain._training.digests import ArrayInfos
from safetrain._training.model import ArrayName, HostArrays
from safetrain._training.placement import host_view
from safetrain.errors import CheckpointError, InvalidArgumentError

_log = logging.getLogger("safetrain.fit")
_HAS_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


class Directory:
    """Reads the newest sound checkpoint, and writes new ones in the background.

    Several processes make the same calls. The first alone changes the directory.

    Args:
        argument: What errors call `path`.

    Attributes:
        current: The folder that was last read or written.
    """

    def __init__(self, path: str | os.PathLike[str], argument: str) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgumentError(f"{argument} is a {type(path).__name__}. Pass a path.")
        # Resolved, because TensorStore would take `link/..` for the folder that holds the link.
        local = None if folders.is_url(path) else Path(path).resolve()
        self._path = epath.Path(local or path)
        # The system frees this lock when the process dies, and a forked worker does not inherit it.
        # A soft lock is a file that exists, and would outlive a process on another host.
        self._lock = None
        if local is not None:
            file = local / ".safetrain-lock"
            self._lock = filelock.FileLock(file, thread_local=False, fallback_to_soft=False)
        self.name, self._label = str(self._path), f"{argument} {self._path}"
        self._frozen = self._path / "frozen-weights"
        self._writes = jax.process_index() == 0
        self._pending: concurrent.futures.Future[None] | None = None
        self._damaged: list[epath.Path] = []  # Spared, since the fault may be the reader's.
        self._obstacle: CheckpointError | None = None  # Why nothing can be saved here.
        self._highest, self._has_read_back = 0, False
        self.current: epath.Path | None = None

    def claim(self) -> None:
        """Keep other runs out until `close`. A failure matters only if there is work to save."""
        if not self._writes:
            return
        # As long as the longest path within a checkpoint, in case the whole is too long.
        probe = self._path / f".safetrain-{uuid.uuid4().hex * 4}"
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            self._acquire()
            with folders.plainly_named(probe):
                probe.write_text("")
                probe.unlink()
        except OSError as error:
            self._obstacle = self._unusable(error)
        numbers = [int(x.name) for x in self._numbered() if _looks_like_ours(x)]
        self._highest = max(numbers, default=0)

    def _acquire(self) -> None:
        try:
            if self._lock is not None:
                self._lock.acquire(blocking=False)
        except filelock.Timeout:
            self._obstacle = self._in_use()
        except OSError as error:
            if error.errno not in _HAS_NO_LOCKS:  # A file system without locks refuses nobody.
                raise

    def _release(self) -> None:
        if self._lock is not None and self._lock.is_locked:
            with contextlib.suppress(OSError):
                os.unlink(self._lock.lock_file)  # First, or this could delete the next run's file.
            self._lock.release()

    def close(self) -> None:
        """Wait for the last save, and let other runs in."""
        try:
            self.wait()
        finally:
            if self._pending is None:
                self._release()
            else:  # The wait was interrupted.
                self._pending.add_done_callback(lambda _: self._release())

    def newest(
        self, is_wanted: Callable[[ArrayName], bool] = lambda name: True
    ) -> Checkpoint | None:
        """The newest sound checkpoint, if there is any. Format 1 is always read whole."""
        self.wait()
        faults = []
        for folder in sorted(self._numbered(), key=_reading_order):
            if not _looks_like_ours(folder) or not folders.is_finished(folder):
                continue
            try:
                checkpoint = self._read(folder, is_wanted)
            except (CheckpointError, MemoryError):
                raise
            except Exception as error:  # Orbax and TensorStore raise all kinds.
                faults.append(f"checkpoint {folder.name} is damaged ({_brief(error)})")
                self._damaged.append(folder)
                continue
            for fault in faults:
                _log.warning("In %s, %s. Using checkpoint %s.", self._path, fault, folder.name)
            self.current = folder
            return checkpoint
        if faults:
            raise self.refusal("; ".join(faults), "Restore a copy, or choose another directory.")
        return None

    def _read(self, folder: epath.Path, is_wanted: Callable[[ArrayName], bool]) -> Checkpoint:
        record = folders.read_record(folder)
        if record["format"] == 1:
            return format_1.read(folder, record)
        if record["format"] in (2, format_2.FORMAT):
            return format_2.read(folder, record, is_wanted)
        raise self.refusal(
            f"its format is {record['format']}, and this safetrain reads 1 to {format_2.FORMAT}",
            "Upgrade safetrain, or choose another directory.",
        )

    def read_frozen(self, wanted: ArrayInfos) -> HostArrays:
        try:
            return format_2.read_verified(self._frozen, wanted)
        except Exception as error:
            raise self.refusal(
                f"{self._frozen.name} is missing or damaged ({_brief(error)})",
                "Pass params with the frozen weights that the run had.",
            ) from error

    def prepare(self, frozen: dict[ArrayName, jax.Array], infos: ArrayInfos) -> None:
        """Make sure that saves will work, and save the `frozen` arrays unless they are there."""
        is_needed = bool(frozen) and self._writes and not self._has_frozen(infos)
        if is_needed and self._obstacle is None and self._frozen.exists():
            if _is_ours(self._frozen) and not folders.has_foreign_files(self._frozen):
                # The folder is damaged, or is of a run that never got as far as a checkpoint.
                folders.remove(self._frozen)
            else:
                self._obstacle = self.refusal(
                    f"its {self._frozen.name} must be written anew, but has files that are not "
                    "known to be safetrain's",
                    "Move that folder away.",
                )
        if _as_on_first_process(self._obstacle is not None):
            raise self._obstacle or self.refusal("the first process cannot", "See its error.")
        if _as_on_first_process(is_needed):
            host = {name: host_view(array) for name, array in frozen.items()}

            def write() -> None:
                format_2.write_frozen(self._frozen, host, infos)
                host.clear()
                if self._writes:
                    format_2.verify(self._frozen)

            self._in_background(write)

    def _has_frozen(self, infos: ArrayInfos) -> bool:
        if not _is_ours(self._frozen) or not folders.is_finished(self._frozen):
            return False
        try:
            return format_2.verify(self._frozen) == infos
        except Exception as error:  # Orbax and TensorStore raise all kinds.
            _log.warning("%s is damaged (%s), and is written again.", self._frozen, _brief(error))
            return False

    def save(self, checkpoint: Checkpoint) -> None:
        """Start to save `checkpoint`. Its arrays are taken, and must not change until `wait`."""
        self.wait()
        others, previous = self._numbered() if self._writes else [], self.current
        # Where there are no locks, as on a bucket, another run is known by what it writes.
        if any(int(x.name) > self._highest and _is_ours(x) for x in others):
            raise self._in_use()
        number = self._highest + 1
        while self._path / str(number) in others:
            number += 1
        self._highest = _as_on_first_process(number)
        folder = self._path / str(self._highest)

        def write() -> None:
            format_2.write(folder, checkpoint)
            checkpoint.arrays.clear()
            if self._writes and not self._has_read_back:  # Later saves differ only in values.
                format_2.verify(folder)
            self.current, self._has_read_back = folder, True
            for other in others:
                if other not in (previous, *self._damaged) and _is_ours(other):
                    folders.remove(other)

        self._in_background(write)

    def _in_background(self, work: Callable[[], None]) -> None:
        pool = concurrent.futures.ThreadPoolExecutor(1, "safetrain-checkpoint")
        self._pending = pool.submit(work)
        pool.shutdown(wait=False)

    def wait(self) -> None:
        """Wait until what is being written is whole. Raises if it could not be written."""
        if self._pending is not None:
            error, self._pending = self._pending.exception(), None
            if error is not None:
                raise self._unusable(error) from error

    def _numbered(self) -> list[epath.Path]:
        try:
            found = list(self._path.iterdir()) if self._path.exists() else []
        except OSError as error:
            raise self._unusable(error) from error
        return sorted((x for x in found if x.name.isdecimal()), key=lambda x: int(x.name))

    def refusal(self, reason: str, remedy: str) -> CheckpointError:
        return CheckpointError(f"Cannot use {self._label}: {reason}. It is unchanged. {remedy}")

    def _in_use(self) -> CheckpointError:
        return self.refusal(
            "another fit that is still running saves there",
            "Give each run a directory of its own, or wait for that one to end.",
        )

    def _unusable(self, error: BaseException) -> CheckpointError:
        return CheckpointError(
            f"Cannot keep checkpoints in {self._label}: {_brief(error)}. Choose a directory "
            "that can be written to, and has room."
        )


def _as_on_first_process(value: int) -> int:
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.broadcast_one_to_all(np.int32(value)))


def _looks_like_ours(folder: epath.Path) -> bool:
    """Whether to try to read `folder`, and to report it if that fails."""
    return any((folder / item).exists() for item in ("arrays/_METADATA", "record/metadata"))


def _is_ours(folder: epath.Path) -> bool:
    """Whether `folder` may be deleted. A link or a renamed copy is the user's."""
    record = _record_if_any(folder)
    if os.path.islink(folder) or _is_renamed(folder, record):
        return False
    return record.get("writer") == "safetrain" or record.keys() == format_1.FIELDS


def _is_renamed(folder: epath.Path, record: folders.Json) -> bool:
    return bool(record.get("folder", folder.name) != folder.name)


def _reading_order(folder: epath.Path) -> tuple[bool, int]:
    """The newest first. A renamed copy is read only as a last resort, whatever its number."""
    return _is_renamed(folder, _record_if_any(folder)), -int(folder.name)


def _record_if_any(folder: epath.Path) -> folders.Json:
    try:
        record = folders.read_record(folder)
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def _brief(error: BaseException) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
