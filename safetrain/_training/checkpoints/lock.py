"""Keep a second run out of a directory, for as long as the first one's process lives."""

import contextlib
import errno
from pathlib import Path

import filelock

_HAS_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


class Lock:
    """The system lets go of it when the process dies, and a forked worker does not inherit it."""

    def __init__(self, directory: Path) -> None:
        self._file = directory / ".safetrain-lock"
        # A soft lock is a file that exists, and would outlive a process on another host.
        self._lock = filelock.FileLock(self._file, thread_local=False, fallback_to_soft=False)

    def acquire(self) -> bool:
        """False if another run has it. A file system without locks refuses nobody."""
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        except OSError as error:
            if error.errno not in _HAS_NO_LOCKS:
                raise
        return True

    def release(self) -> None:
        if self._lock.is_locked:
            with contextlib.suppress(OSError):
                self._file.unlink()  # First, or it could be the next run's that is deleted.
            self._lock.release()
