"""`install` and `uninstall`: the only code that changes upstream's names or primitives.

What this imports is in `sys.modules` before the program starts, and hides the program's own module
of that name, such as a `random.py`. So what only an option needs is imported for that option.
"""

import atexit
import functools
import importlib
import os
import sys
import warnings

from safetrain._install import cache_directory, environment, state
from safetrain._install.imports import ImportWatcher
from safetrain._install.late import too_late_for
from safetrain._install.replacement import Replacement
from safetrain.errors import InvalidArgumentError, LateInstallWarning

# For each of upstream's modules, the module of ours whose `replacements()` lists what to rebind.
_TARGETS = {
    "jax": "for_jax",
    "optax": "for_optax",
    "flax.nnx": "for_nnx",
    "multiprocessing.spawn": "for_workers",
}


def install(
    *,
    strict: bool | None = None,
    report: bool | None = None,
    cache: bool | str | os.PathLike[str] | None = None,
) -> None:
    """Make JAX, Optax and NNX compile once, for this program and the libraries that it imports.

    It replaces `jax.jit`, the implementations of JAX's control flow and integer powers, and the
    functions of Optax and NNX, each when its module is imported. Call it before other imports: it
    gives a `LateInstallWarning` that names the modules that have already used upstream's `jit`. It
    can be repeated, and an option that is not given stays as it is. The Python processes that this
    one starts from now on get the same installation.

    Args:
        strict: Make a tracer that escapes from your code an error, rather than a warning.
        report: Print at exit the compiles that were saved, and your lines that keep compiling.
        cache: Keep programs on disk, with their numbers as arguments, so that another process with
            other numbers compiles nothing. It is a directory, or True for JAX's own if you have set
            that, and otherwise `~/.cache/safetrain`.

    Examples:
        >>> import safetrain
        >>> safetrain.install()
        >>> import jax
        >>> safetrain.clear_cache()
        >>> [int(jax.jit(lambda x: x + 1)(n)) for n in range(3)]  # Three functions, one program.
        [1, 2, 3]
        >>> safetrain.cache_info().size
        1
        >>> safetrain.uninstall()
    """
    for name, value in {"strict": strict, "report": report}.items():
        if not isinstance(value, bool | None):
            raise InvalidArgumentError(f"{name} must be True or False, not {value!r}.")
    state.cache = state.cache if cache is None else cache_directory.checked_option(cache)
    state.strict = state.strict if strict is None else strict
    state.reports = state.reports if report is None else report
    was_installed, state.is_installed = state.is_installed, True
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.catch_up()
    _update_report()
    environment.update_environment()
    in_place = (each for target in state.rebound.values() for each in target)
    jits = [each.original for each in in_place if each.name == "jit"]
    if not was_installed and jits and (late := too_late_for(jits)):
        message = (
            f"safetrain.install() came too late for {', '.join(late)}. What these have already "
            "jitted, or will jit with a `jit` that they imported by name, may compile again and "
            "again. Call install() before importing them, or start with `python -m safetrain`."
        )
        warnings.warn(message, LateInstallWarning, stacklevel=2)


def install_in_worker(options: str) -> None:
    """`install`, with the options that the parent has checked and passed on."""
    environment.take_options(options)
    install()


def uninstall() -> None:
    """Undo `install`. Functions and optimizers that were made meanwhile keep working.

    Examples:
        >>> import jax, safetrain
        >>> before = jax.jit
        >>> safetrain.install()
        >>> jax.jit is before
        False
        >>> safetrain.uninstall()
        >>> jax.jit is before
        True
    """
    state.is_installed = state.strict = state.reports = state.cache = False
    _update_disk_cache()
    _update_report()
    environment.update_environment()
    if _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
    while state.rebound:
        for each in state.rebound.popitem()[1]:
            each.swap(each.ours, each.original)


def load_ipython_extension(shell: object) -> None:
    """`%load_ext safetrain`."""
    install()


def unload_ipython_extension(shell: object) -> None:
    """`%unload_ext safetrain`."""
    uninstall()


def _rebind(target: str) -> None:
    if state.is_installed and target not in state.rebound:
        state.rebound[target] = _replacements(target)
        for each in state.rebound[target]:
            each.swap(each.original, each.ours)
    if target == "jax" and state.rebound.get(target):
        _update_disk_cache()


def _update_disk_cache() -> None:
    if state.disk_cache is not None and state.disk_cache.place != state.cache:
        state.disk_cache.close()
        state.disk_cache = None
    if state.disk_cache is None and state.cache is not False:
        from safetrain._install.disk_cache import DiskCache

        state.disk_cache = DiskCache(state.cache)


@functools.cache
def _replacements(target: str) -> list[Replacement]:
    try:
        return importlib.import_module(f"safetrain._install.{_TARGETS[target]}").replacements()
    except Exception as error:  # A version that we do not know must not stop the program.
        log = importlib.import_module("logging").getLogger("safetrain")
        log.warning("safetrain leaves %s as it is, and so cures nothing there: %s", target, error)
        return []


def _update_report() -> None:
    if state.reports or state.collector is not None:
        from safetrain._install import worker_reports
        from safetrain._install.report import print_at_exit

        atexit.unregister(print_at_exit)
        if state.reports:
            worker_reports.open_folder()
            atexit.register(print_at_exit)
        else:
            worker_reports.close_folder()


_watcher = ImportWatcher(_TARGETS, _rebind)
