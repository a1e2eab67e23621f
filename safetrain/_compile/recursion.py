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
    """`limit` is the program's own, while it is raised. `users` are the blocks of all threads."""

    def __init__(self) -> None:
        self.lock, self.users, self.limit = threading.RLock(), 0, 0


_room = _Room()


@contextlib.contextmanager
def room_to_nest() -> Iterator[None]:
    """If the stack has grown deep, raise Python's recursion limit until all such blocks have ended.

    A program that does not nest deeply never sees a limit other than its own.
    """
    with _room.lock:
        with contextlib.suppress(ValueError):  # The stack has no frame that deep.
            if not _room.limit and sys._getframe(sys.getrecursionlimit() // 2):
                _room.limit = sys.getrecursionlimit()
                sys.setrecursionlimit(int(_FACTOR * _room.limit))
        _room.users += 1
    try:
        yield
    finally:
        with _room.lock:
            _room.users -= 1
            if not _room.users and _room.limit:
                limit, _room.limit = _room.limit, 0
                # The program may have set its own meanwhile, or this thread be too deep for it.
                if sys.getrecursionlimit() == int(_FACTOR * limit):
                    with contextlib.suppress(RecursionError):
                        sys.setrecursionlimit(limit)
