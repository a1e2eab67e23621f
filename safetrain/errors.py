"""The errors that safetrain raises."""

from typing import Any


class SafetrainError(Exception):
    """Base of safetrain's errors."""


class InvalidArgumentError(SafetrainError, ValueError, TypeError):
    """An argument has the wrong type, shape or value."""


class TracerEscapeError(SafetrainError):
    """A traced function stored one of its tracers where it outlives the trace."""


class UnsupportedJaxError(SafetrainError, RuntimeError):
    """The installed JAX works differently from what safetrain assumes."""


class ClosedError(SafetrainError, RuntimeError):
    """A predictor was used after it was closed or its weights were deleted."""


class CheckpointError(SafetrainError, ValueError):
    """A checkpoint does not belong to this run, or cannot be read. It is left as it was."""


class NonFiniteLossError(SafetrainError, FloatingPointError):
    """Training stopped because the loss, or the state after it, is NaN or infinite.

    Attributes:
        step: The step that failed, counted from 1 over the whole run.
        last_good: A `FitResult` on the host, from before that step, whose values are finite.
    """

    def __init__(self, message: str, step: int = 0, last_good: Any = None) -> None:
        super().__init__(message)
        self.step = step
        self.last_good = last_good
