"""Let Ctrl-C through only where it leaves a fit at a whole step, which can then be saved."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_log = logging.getLogger("safetrain.fit")


class Interrupts:
    """A step donates its state, so an exception at the wrong moment would leave none to save.

    Args:
        is_on: If false, Ctrl-C acts at once, as it does anywhere.

    Attributes:
        caught: The interrupt, once there was one. The caller saves, and then raises it.
    """

    def __init__(self, is_on: bool) -> None:
        self._is_on, self._is_allowed, self._is_pending = is_on, False, False
        self.caught: KeyboardInterrupt | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold back the first Ctrl-C until `allowing` is called, or else until the end."""
        previous = signal.getsignal(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()
        if not (self._is_on and is_main and callable(previous)):
            yield
            return

        def hold(number: int, frame: FrameType | None) -> None:
            if self._is_allowed or self._is_pending or self.caught is not None:
                previous(number, frame)
            else:
                self._is_pending = True

        signal.signal(signal.SIGINT, hold)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) is hold:  # A callback may have set its own.
                signal.signal(signal.SIGINT, previous)
        self._deliver()

    def allowing(self, work: Callable[[], T]) -> T | None:
        """Do `work`, which Ctrl-C may end anywhere. After any interrupt, this returns None."""
        if not self._is_on:
            return work()
        if self.caught is not None:
            return None
        try:
            try:
                self._is_allowed = True
                self._deliver()
                return work()
            finally:
                self._is_allowed = False
        except KeyboardInterrupt as error:
            self.caught = error
            _log.warning("Saving the last whole step. Interrupt again to stop without that.")
            return None

    def _deliver(self) -> None:
        if self._is_pending:
            self._is_pending = False
            signal.raise_signal(signal.SIGINT)
