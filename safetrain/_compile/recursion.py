"""Make room for our Python frames, so that jitted calls nest as deeply here as they do upstream.

Python 3.12 also has a fixed limit for calls that pass through C, as those of a `functools.partial`,
a class or an object with `__call__` do. So the way from a jitted call to its trace avoids those.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator

# A nested call takes up to 3.4 times as many frames as upstream's, in `nnx.jit`. With much more
# room than that, XLA would overflow its own stack before Python raised a `RecursionError`.
_FACTOR = 3.5


class _Room:
    def __init__(self) -> None:
        self.lock, self.users, self.limit = threading.RLock(), 0, 0


_room = _Room()


@contextlib.contextmanager
def room_to_nest() -> Iterator[None]:
    """Raise Python's recursion limit for as long as any thread is in such a block."""
    with _room.lock:
        if not _room.users:
            _room.limit = sys.getrecursionlimit()
            sys.setrecursionlimit(_raised())
        _room.users += 1
    try:
        yield
    finally:
        with _room.lock:
            _room.users -= 1
            # The program may have set its own limit meanwhile. Or this thread, which came in while
            # another had raised the limit, may be too deep for the old one.
            if not _room.users and sys.getrecursionlimit() == _raised():
                with contextlib.suppress(RecursionError):
                    sys.setrecursionlimit(_room.limit)


def _raised() -> int:
    return min(int(_FACTOR * _room.limit), 2**31 - 1)
