"""Report a JAX that does not work as we assume."""

import contextlib
from collections.abc import Iterator

import jax

from safetrain.errors import UnsupportedJaxError


@contextlib.contextmanager
def assuming(what: str) -> Iterator[None]:
    """Turn any failure of the block into an error that says `what` is no longer true."""
    try:
        yield
    except Exception as error:
        raise UnsupportedJaxError(
            f"safetrain cannot run on jax {jax.__version__}: it assumes that {what}, and found "
            f"otherwise ({error!r}). Upgrade safetrain, or install a JAX that it is tested on: "
            "0.10.2 to 0.12.2."
        ) from error
