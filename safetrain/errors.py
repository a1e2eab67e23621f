"""The errors and warnings that safetrain raises."""

from typing import Any


class SafetrainError(Exception):
    """Base of safetrain's errors.

    Examples:
        >>> import safetrain
        >>> try:
        ...     safetrain.Sequential([])
        ... except safetrain.SafetrainError as error:
        ...     print(type(error).__name__)
        InvalidArgumentError
    """


class InvalidArgumentError(SafetrainError, ValueError, TypeError):
    """An argument has the wrong type, shape or value.

    Examples:
        >>> import safetrain
        >>> try:
        ...     safetrain.Sequential([])
        ... except safetrain.InvalidArgumentError as error:
        ...     print(error)
        layers is empty: there is no layer at index 0. Add one.
    """


class TracerEscapeError(SafetrainError):
    """A traced function stored one of its tracers where it outlives the trace.

    Examples:
        >>> import safetrain
        >>> outputs = []
        >>> try:
        ...     safetrain.jit(lambda x: outputs.append(x * 2))(1.0)
        ... except safetrain.TracerEscapeError as error:
        ...     print("`outputs[0]`" in str(error))
        True
        >>> outputs.clear()
    """


class UnsupportedJaxError(SafetrainError, RuntimeError):
    """The installed JAX works differently from what safetrain, or the installed Flax, assumes.

    Examples:
        >>> import jax, safetrain
        >>> try:
        ...     step = safetrain.jit(abs)
        ...     result = step(-1)  # The first use checks the installed JAX.
        ... except safetrain.UnsupportedJaxError:
        ...     result = jax.jit(abs)(-1)
        >>> int(result)
        1
    """


class ClosedError(SafetrainError, RuntimeError):
    """A predictor was used after it was closed or its weights were deleted.

    Examples:
        >>> import safetrain
        >>> predict = safetrain.inference(lambda w, x: w * x, 2.0)
        >>> predict.close()
        >>> try:
        ...     predict(1.0)
        ... except safetrain.ClosedError as error:
        ...     print(error)
        This predictor is closed. Make a new one with safetrain.inference.
    """


class CheckpointError(SafetrainError, ValueError):
    """A checkpoint is of another run, or cannot be read or written. What is there is kept.

    Examples:
        >>> import tempfile, numpy as np, safetrain
        >>> call = lambda w, x: (w * x).mean(), 1.0, safetrain.optax.sgd(0.5), np.ones(2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result = safetrain.fit(*call, checkpoint_dir=folder)
        ...     try:
        ...         safetrain.fit(*call, checkpoint_dir=folder, seed=1)
        ...     except safetrain.CheckpointError as error:
        ...         print("seed is 0 instead of 1" in str(error))
        True
    """


class NonFiniteLossError(SafetrainError, FloatingPointError):
    """Training stopped because the loss, or the state after it, is NaN or infinite.

    Attributes:
        step: The step that failed, counted from 1 over the whole run.
        last_good: A `FitResult` on the host, from before that step, whose values are finite.

    Examples:
        >>> import numpy as np, safetrain
        >>> data, tx = np.array([1.0, np.nan]), safetrain.optax.sgd(0.5)
        >>> try:
        ...     safetrain.fit(lambda w, x: (w * x).mean(), 1.0, tx, data, 1, 1, shuffle=False)
        ... except safetrain.NonFiniteLossError as error:
        ...     print(error.step, error.last_good.params)
        2 0.5
    """

    def __init__(self, message: str, step: int = 0, last_good: Any = None) -> None:
        super().__init__(message)
        self.step = step
        self.last_good = last_good


class TracerEscapeWarning(UserWarning):
    """Under `install()`, your code stored a tracer where it outlives its trace.

    Examples:
        >>> import warnings, jax, safetrain
        >>> outputs = []
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     safetrain.install()
        ...     jax.jit(lambda x: outputs.append(x * 2))(1.0)
        >>> caught[-1].category.__name__
        'TracerEscapeWarning'
        >>> outputs.clear(); safetrain.uninstall()
    """


class LateInstallWarning(UserWarning):
    """`install()` came after a module had used upstream's `jit`, or imported it by name.

    Examples:
        >>> import warnings, safetrain, jax.experimental.ode
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     safetrain.install()
        >>> "jax.experimental.ode" in str(caught[0].message)
        True
        >>> safetrain.uninstall()
    """


class RecompileWarning(UserWarning):
    """A function keeps compiling. It is given once, with the argument that changes and the remedy.

    Examples:
        >>> import warnings, safetrain
        >>> with warnings.catch_warnings():  # For a function that is meant to see many shapes.
        ...     warnings.simplefilter("ignore", safetrain.RecompileWarning)
        ...     print(safetrain.jit(abs)(-1))
        1
    """
