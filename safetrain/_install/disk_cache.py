"""`--cache`: programs that take their numbers as arguments, in JAX's own disk cache."""

import contextlib
import logging
import os
import threading
import warnings
from typing import Any, Literal, cast

import jax
from jax.experimental.compilation_cache import compilation_cache

from safetrain._compile.cache import CACHE, configure_cache
from safetrain._install.cache_directory import default_directory
from safetrain._install.cache_folder import MAX_BYTES, CacheFolder
from safetrain._jax import disk
from safetrain.errors import UnsupportedJaxError

_DIRECTORY = "jax_compilation_cache_dir"
_SETTINGS = {
    "jax_persistent_cache_min_compile_time_secs": 0.0,
    "jax_persistent_cache_min_entry_size_bytes": -1,
    # XLA's own files would be neither checked nor bounded.
    "jax_persistent_cache_enable_xla_caches": "none",
}
_log = logging.getLogger("safetrain")


class _ThisThread(threading.local):
    """`compile` is closed when the compile that this thread has begun ends."""

    def __init__(self) -> None:
        self.compile = contextlib.ExitStack()


class DiskCache:
    """Keeps JAX's cache on, and in a `CacheFolder`, until it is closed.

    Attributes:
        place: The user's directory, or True for JAX's own if that is set, and else the default.
    """

    def __init__(self, place: str | Literal[True]) -> None:
        self.place = place
        self._lock, self._thread = threading.RLock(), _ThisThread()
        self._folder: CacheFolder | None = None
        self._is_writable = True
        self._users_directory = self._directory = _setting(_DIRECTORY)
        self._mode_before = configure_cache(share_numbers="always")["share_numbers"]
        ours = [name for name in _SETTINGS if name.upper() not in os.environ]
        self._settings_before = {name: _setting(name) for name in ours}
        for name in ours:
            jax.config.update(name, _SETTINGS[name])
        # JAX warns of an entry that it cannot read or write. Under `-W error` that would be fatal.
        warnings.filterwarnings("default", "Error (reading|writing) persistent compilation cache")
        self._warning_filter = warnings.filters[0]
        jax.monitoring.register_event_listener(self._on_event)
        jax.monitoring.register_event_duration_secs_listener(self._on_duration)
        self._choose_folder()

    def close(self) -> None:
        """Put JAX's settings back, but for those that the user has changed since."""
        jax.monitoring.unregister_event_listener(self._on_event)
        jax.monitoring.unregister_event_duration_listener(self._on_duration)
        if self._warning_filter in (filters := cast(list[object], warnings.filters)):
            filters.remove(self._warning_filter)
        for name, before in self._settings_before.items():
            if _setting(name) == _SETTINGS[name]:
                jax.config.update(name, before)
        if _setting(_DIRECTORY) == self._directory:
            self._point_jax_at(self._users_directory)
        if CACHE.options["share_numbers"] == "always":
            configure_cache(share_numbers=self._mode_before)

    def _choose_folder(self) -> None:
        directory = self.place
        if directory is True:
            directory = self._users_directory or default_directory()
        limit = _setting("jax_compilation_cache_max_size")
        max_bytes = limit if isinstance(limit, int) and limit > 0 else MAX_BYTES
        # A bucket is JAX's alone to look after.
        self._folder = None if "://" in directory else CacheFolder(directory, max_bytes)
        self._point_jax_at(directory if self._folder is None else str(self._folder.path))

    def _point_jax_at(self, directory: str | None) -> None:
        self._directory = directory
        jax.config.update(_DIRECTORY, directory)
        compilation_cache.reset_cache()  # JAX reads the setting only once.

    def _on_event(self, event: str, **details: str | int) -> None:
        try:
            if event == disk.BEFORE_READ:
                self._before_read()
            elif event == disk.BEFORE_WRITE and self._folder is not None:
                self._folder.expect(*disk.entry_being_written())
        except FileNotFoundError:  # The folder is being deleted. The next compile makes it again.
            self._thread.compile.enter_context(disk.storing_nothing())
        except (OSError, UnsupportedJaxError) as error:
            with self._lock:
                self._give_up(error, still_reads=event == disk.BEFORE_WRITE)

    def _before_read(self) -> None:
        with self._lock:
            if _setting(_DIRECTORY) != self._directory:  # The program has set it since.
                self._users_directory = _setting(_DIRECTORY)
                self._choose_folder()
            folder = self._folder
        must_compile = disk.program_may_be_serialized_on_cpu()
        if folder is not None:
            folder.prepare()
            if must_compile:
                folder.discard(disk.key_being_read())
            elif folder.has_whole_entry(disk.key_being_read()):
                return
        if self._directory and (must_compile or not self._may_store()):
            self._thread.compile.enter_context(disk.storing_nothing())

    def _may_store(self) -> bool:
        if not self._is_writable or disk.program_spans_cpu_processes():
            return False
        # Our programs take captured arrays as arguments, but one that JAX compiles may hold them.
        if holds_an_array := disk.program_holds_an_array():
            _log.debug("Not storing %s: it holds an array.", disk.key_being_read())
        return not holds_an_array

    def _on_duration(self, event: str, duration_secs: float, **details: str | int) -> None:
        if event == disk.AFTER_COMPILE:
            self._thread.compile.close()

    def _give_up(self, error: Exception, still_reads: bool) -> None:
        if self._is_writable:
            message = "safetrain stores no more programs in %s, and compiles them instead: %s"
            _log.warning(message, self._directory, error)
        self._is_writable = False
        if not still_reads:
            self._folder = None
            self._point_jax_at(None)


def _setting(name: str) -> Any:
    return jax.config.values[name]
