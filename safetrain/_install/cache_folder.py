"""The folder in which JAX stores programs: private, bounded, and for one kind of processor.

JAX writes an entry in place, never replaces one that is damaged, and has no checksum if it
compresses with Zstandard. So a digest lies beside each entry, and an entry that does not match it
is deleted before JAX reads it. That needs no lock: a race costs a compile.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
from pathlib import Path

import numpy as np

from safetrain._install.cache_directory import make_private

MAX_BYTES = 1 << 30
_MAX_FILES = 16_384
_ENTRY, _DIGESTS = "-cache", "-digests"
_SUFFIXES = _ENTRY, _DIGESTS, "-atime"  # JAX adds the last, if the user has given it a size limit.
_TRIM_EVERY = 16  # A process trims each time that it has filled the folder by this part.


class CacheFolder:
    """This processor's part of a cache directory. All the parts together hold `max_bytes`.

    JAX can bound its cache too, but then it reads a file for every entry in each write, under a
    lock that all processes share. With small programs let in, that takes longer than to compile.
    """

    def __init__(self, directory: str, max_bytes: int) -> None:
        self.path = Path(os.path.abspath(directory), f"safetrain-{_processor()}")
        self._max_bytes = max_bytes
        self._part_filled = 1.0  # Since the last trim. So the first write trims.

    def prepare(self) -> None:
        """Create the folder if it is not there, or no longer. Raises as `make_private` does."""
        make_private(str(self.path.parent))
        make_private(str(self.path))

    def has_whole_entry(self, key: str) -> bool:
        """Whether JAX may read this entry. If not, it is deleted."""
        entry, digests = self._files(key)
        with contextlib.suppress(FileNotFoundError):
            digest = hashlib.sha256(entry.read_bytes()).digest()
            if digests.exists() and digest in digests.read_bytes():
                with contextlib.suppress(OSError):  # A cache that is read-only still serves.
                    os.utime(entry)
                    os.utime(digests)
                return True
            entry.unlink()
        return False

    def discard(self, key: str) -> None:
        self._files(key)[0].unlink(missing_ok=True)

    def expect(self, key: str, contents: bytes) -> None:
        """Make room for the entry that JAX is about to write, and note its digest."""
        self.discard(key)  # JAX could not load it, or another process has just won.
        self._part_filled += max(len(contents) / self._max_bytes, 2 / _MAX_FILES)
        if self._part_filled >= 1 / _TRIM_EVERY:
            self._part_filled = 0
            self._trim(len(contents))
        # Processes that compile at the same time each add theirs, and any one's entry may stay.
        with self._files(key)[1].open("ab") as file:
            file.write(hashlib.sha256(contents).digest())

    def _files(self, key: str) -> tuple[Path, Path]:
        return self.path / f"{key}{_ENTRY}", self.path / f"{key}{_DIGESTS}"

    def _trim(self, coming_bytes: int) -> None:
        """Delete the files that were used longest ago, to leave room until the next trim."""
        files = []
        for path in self.path.parent.glob(f"safetrain-{'[0-9a-f]' * 12}/*"):
            with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
                if path.name.endswith(_SUFFIXES):
                    files.append((path.stat(), path))
        files.sort(key=lambda file: file[0].st_mtime_ns, reverse=True)
        share, total = 1 - 1 / _TRIM_EVERY, coming_bytes
        for count, (info, path) in enumerate(files, 1):
            total += info.st_size
            if total > share * self._max_bytes or count > share * _MAX_FILES:
                path.unlink(missing_ok=True)


@functools.cache
def _processor() -> str:
    """Differs between processors for which XLA makes different code. JAX's key may not."""
    # NumPy knows the vector instructions on any system, and Linux knows the rest.
    facts = [platform.machine(), np.show_config("dicts")["SIMD Extensions"].get("found")]
    with contextlib.suppress(OSError):
        fields = "vendor_id|cpu family|model|flags|Features|CPU implementer|CPU part"
        text = Path("/proc/cpuinfo").read_text()
        facts += sorted(set(re.findall(rf"^(?:{fields})\s*:.*", text, re.MULTILINE)))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
