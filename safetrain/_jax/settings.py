"""Keys for JAX's settings, and what they mean for constants."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.extend.backend
import numpy as np

from safetrain._jax import originals

# These settings change what JAX reports or stores. Any other setting may change what it compiles.
_DIAGNOSTICS = (
    "jax_array_garbage_collection_guard",
    "jax_check_tracer_leaks",
    "jax_compilation_cache_dir",
    "jax_debug_log_modules",
    "jax_explain_cache_misses",
    "jax_log_",
    "jax_logging_level",
    "jax_no_tracing",
    "jax_persistent_cache_",
    "jax_traceback_filtering",
    "jax_transfer_guard",
)
_config: Any = jax.config  # Its attributes are made at run time, out of mypy's sight.
_first_seen: dict[str, object] = {}  # The value of each setting when we first read it.


@jax.tree_util.register_static
class _Token:
    """Stands for one combination of the settings that JAX traces under."""


# JAX traces this once for each combination of x64, precision, mesh, named axes and the rest, and
# again after its caches are cleared. So the result changes exactly when JAX would trace again.
_token = originals.jit(lambda: _Token())


def trace_settings() -> Hashable:
    """A key for the settings of this thread that JAX traces under."""
    return _token.eval_shape()


def compiler_settings() -> frozenset[tuple[str, str]]:
    """A key for all settings that may change what is compiled, such as the optimization level."""
    # Only changes count, since importing a part of JAX adds its settings to the list.
    return frozenset(
        (name, repr(value))
        for name, value in jax.config.values.items()
        if _first_seen.setdefault(name, value) != value and not name.startswith(_DIAGNOSTICS)
    )


@functools.cache
def clear_with_jax(clear: Callable[[], None]) -> object:
    """Have JAX call `clear` when it clears its own caches. JAX holds the result weakly."""
    cache: Any = functools.cache(clear)  # Has the methods that JAX expects of a cache.
    cache.cache_clear = clear
    jax.extend.backend.register_backend_cache(cache, "safetrain's programs")
    return cache


def is_embedded(array: jax.Array | np.ndarray) -> bool:
    """Whether `jax.jit` writes this captured array into the program, rather than passing it."""
    # The flag is off before jax 0.12, and JAX means to remove it.
    passes_large_arrays = getattr(_config, "jax_use_simplified_jaxpr_constants", True)
    largest = _config.jax_embedded_constants_max_bytes
    return not passes_large_arrays or not array.ndim or array.nbytes <= largest


def jit_is_disabled() -> bool:
    return _config.jax_disable_jit


def explains_cache_misses() -> bool:
    return _config.jax_explain_cache_misses


def is_debugging_nans() -> bool:
    return _config.jax_debug_nans or _config.jax_debug_infs
