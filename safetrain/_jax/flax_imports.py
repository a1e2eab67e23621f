"""Explain a Flax that cannot be imported on the installed JAX.

Flax uses JAX's internals and gives it no upper bound, so pip installs pairs that fail. Nothing here
lists those pairs: only an import that has failed is explained.
"""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator

from safetrain.errors import UnsupportedJaxError

JAX_LIMIT = (0, 12, 2)
"""The first JAX on which no released Flax can import NNX. The extras that need NNX exclude it."""


@contextlib.contextmanager
def explaining_flax() -> Iterator[None]:
    """If the block fails to import Flax, raise an error with the versions and the remedy."""
    try:
        yield
    except Exception as error:
        if message := explanation(error):
            raise UnsupportedJaxError(message) from error
        raise


def explanation(error: Exception) -> str | None:
    """What to tell the user, or None if `error` has another cause than the pair of versions."""
    importing = [
        name
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "<module>"
        and (name := frame.f_globals.get("__name__", "")).partition(".")[0] == "flax"
    ]
    jax = sys.modules.get("jax")
    lacks_a_package = isinstance(error, ModuleNotFoundError) and "." not in (error.name or "")
    if not importing or jax is None or lacks_a_package:
        return None
    command = "pip install --upgrade flax"
    remedy = f"Run `{command}`."
    if jax.__version_info__ >= JAX_LIMIT:
        limit = ".".join(map(str, JAX_LIMIT))
        remedy = (
            f'Run `{command} "jax<{limit}"`. On an accelerator, name its extra too, as in '
            f'"jax[cuda13]<{limit}".'
        )
    return (
        f"flax {_flax_version()} does not work with jax {jax.__version__}: `import {importing[0]}` "
        f"fails inside Flax ({type(error).__name__}: {error}). {remedy}"
    )


def _flax_version() -> str:
    if version := getattr(sys.modules.get("flax"), "__version__", None):
        return str(version)
    try:  # Flax failed before it could say.
        return importlib.import_module("importlib.metadata").version("flax")
    except ImportError:
        return "(of unknown version)"
