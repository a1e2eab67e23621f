"""Which directory may hold a cache. A bad one is refused before the program starts."""

import errno
import os
import stat
import sys

from safetrain.errors import InvalidArgumentError


def default_directory() -> str:
    cache_home = os.environ.get("XDG_CACHE_HOME", "")
    home = cache_home if os.path.isabs(cache_home) else os.path.expanduser("~/.cache")
    return os.path.join(home, "safetrain")


def checked_option(cache: object) -> bool | str:
    """The `cache` of `install`. A path is made absolute, since the program may change directory."""
    if cache is True:
        if "jax" in sys.modules:
            jaxs_own = sys.modules["jax"].config.jax_compilation_cache_dir
        else:
            jaxs_own = os.environ.get("JAX_COMPILATION_CACHE_DIR")
        # It is created on first use, by when the program may have named another.
        if os.path.exists(directory := jaxs_own or default_directory()):
            make_private(directory)
    if isinstance(cache, bool):
        return cache
    path = os.fspath(cache) if isinstance(cache, str | os.PathLike) else None
    if not isinstance(path, str) or not path or "://" in path:
        raise InvalidArgumentError(
            f"cache must be True, False or a local directory, not {cache!r}. For a bucket, pass "
            "True and set JAX_COMPILATION_CACHE_DIR."
        )
    path = os.path.abspath(os.path.expanduser(path))
    try:
        make_private(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A full disk only costs compiles.
            message = f"The cache directory cannot be created ({error}). Name another place."
            raise InvalidArgumentError(message) from None
    return path


def make_private(directory: str) -> None:
    """Create `directory` for this user alone, or check that no one else can write to it.

    Raises:
        InvalidArgumentError: It is a file, or others could put code in it.
        OSError: It cannot be created.
    """
    try:
        os.makedirs(directory, 0o700, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        message = f"cache must be a directory, and there is a file in the way of {directory}."
        raise InvalidArgumentError(f"{message} Name another place.") from None
    if os.name != "posix":
        return
    info = os.stat(directory)
    if info.st_uid not in (os.geteuid(), 0):
        cause, remedy = "belongs to another user", "Name a directory of your own."
    elif info.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        cause, remedy = "can be written to by others", "Run `chmod go-w` on it, or name another."
    else:
        return
    raise InvalidArgumentError(
        f"The cache directory {directory} {cause}, who could make your program run their code. "
        f"{remedy}"
    )
