"""What JAX's disk cache is about to read or write, for a listener to `jax.monitoring`.

JAX announces both, but its events name no entry. So these read the frame that sent the event.
"""

import contextlib
import math
import re
import sys
import traceback
from typing import Any

import jax

from safetrain._jax.assumptions import assuming

BEFORE_READ = "/jax/compilation_cache/compile_requests_use_cache"
BEFORE_WRITE = "/jax/compilation_cache/cache_misses"
AFTER_COMPILE = "/jax/core/compile/backend_compile_duration"
"""This one comes for a program that was read from disk too."""
AFTER_HIT = "/jax/compilation_cache/cache_hits"

_READER, _WRITER = "compile_or_get_cached", "put_executable_and_time"
_LONGEST_TABLE_OF_JAXS = 4  # The rotations of its random generator.


def key_being_read() -> str:
    return _local(_READER, "cache_key")


def entry_being_written() -> tuple[str, bytes]:
    """Its key, and the contents of its file."""
    return _local(_WRITER, "cache_key"), _local(_WRITER, "executable_and_time")


def program_holds_an_array() -> bool:
    """Whether the program that is being looked up has an array written into it."""
    module = _local(_READER, "computation")
    # MLIR elides a long constant, unless all of its elements are equal.
    text = module.operation.get_asm(large_elements_limit=_LONGEST_TABLE_OF_JAXS)
    return re.search(r"\.constant\b.*dense_resource<", text) is not None


def program_spans_cpu_processes() -> bool:
    """If so it must not be stored: on jax 0.12.1 a job hangs when only one process loads it."""
    is_multi_process = _local(_READER, "is_multi_process")
    return is_multi_process and _local(_READER, "backend").platform == "cpu"


def program_may_be_serialized_on_cpu() -> bool:
    """If so it must be compiled: one that was loaded serializes without its kernels, silently."""
    running = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    is_ahead_of_time = jax.stages.Lowered.compile.__code__ in running
    return is_ahead_of_time and _local(_READER, "backend").platform == "cpu"


def storing_nothing() -> contextlib.AbstractContextManager[object]:
    """In this thread, no compile takes long enough to be stored."""
    with assuming("a setting can be changed for one thread"):
        settings = vars(jax.config)["_value_holders"]
        return settings["jax_persistent_cache_min_compile_time_secs"](math.inf)


def _local(function: str, name: str) -> Any:
    with assuming(f"its disk cache sends its events from {function}"):
        for frame, _ in traceback.walk_stack(sys._getframe().f_back):
            if frame.f_code.co_name == function:
                return frame.f_locals[name]
        raise LookupError(function)
