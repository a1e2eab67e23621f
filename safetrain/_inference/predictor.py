"""`safetrain.inference`."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Self

import flax.errors
import flax.linen as nn
import jax
from flax import nnx

from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.specialization import Policy
from safetrain._guard.guard import EscapeGuard
from safetrain._inference.batching import fixed_batches, gather
from safetrain._inference.throughput import no_array_error
from safetrain._inference.weights import Packing
from safetrain._support import (
    check_count,
    collected,
    count_examples,
    is_array,
    is_loader,
    progress_bar,
)
from safetrain.errors import ClosedError, InvalidArgumentError

_NOT_GIVEN: Any = object()
_WRONG_VARIABLES = (
    flax.errors.ScopeParamShapeError,
    flax.errors.ScopeParamNotFoundError,
    flax.errors.ScopeCollectionNotFound,
    flax.errors.ScopeVariableNotFoundError,
)


def inference(model: Any, variables: Any = _NOT_GIVEN, /, **options: Any) -> "Predictor":
    """Compile `model` for prediction, with its weights held on the device.

    Args:
        model: A Linen module, an NNX module (run in eval mode, and left untouched), or a function
            called as `model(variables, *inputs)`.
        variables: The Linen variables or the function's parameters. An NNX module has its own.
        **options: Passed to every call, such as `method` or `train=False`.

    Examples:
        >>> import flax.linen as nn, jax, numpy as np, safetrain
        >>> model, x = nn.Dense(2), np.ones((5, 3), "float32")
        >>> with safetrain.inference(model, model.init(jax.random.key(0), x)) as predict:
        ...     predict(x).shape
        (5, 2)
    """
    if isinstance(model, nnx.Module):
        if variables is not _NOT_GIVEN:
            raise InvalidArgumentError(
                "variables was given, but an NNX module holds its own. Call inference(model)."
            )
        with collected():
            graph, variables = nnx.split(model)
        apply = functools.partial(_call_nnx, graph)
    elif not isinstance(model, nn.Module) and not callable(model):
        raise InvalidArgumentError(
            f"model is a {type(model).__name__}. Pass a Linen module, an NNX module or a function."
        )
    elif variables is _NOT_GIVEN:
        raise InvalidArgumentError(
            "variables is missing. Call inference(model, variables), with {} if there are none."
        )
    else:
        apply = functools.partial(_call_linen, model) if isinstance(model, nn.Module) else model
    return Predictor(
        apply, variables, options, getattr(model, "__qualname__", type(model).__name__)
    )


def _call_linen(model: nn.Module, variables: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return model.apply(variables, *args, **kwargs)
    except _WRONG_VARIABLES as error:
        raise InvalidArgumentError(
            "variables do not match the model and its input. Pass the whole result of "
            f"model.init, with every collection. Flax says: {error}"
        ) from error


def _call_nnx(
    graph: Any, state: Any, /, *args: Any, method: Any = "__call__", **kwargs: Any
) -> Any:
    model = nnx.merge(graph, state, copy=True)
    model.eval()
    if isinstance(method, str):
        return getattr(model, method)(*args, **kwargs)
    return getattr(method, "__func__", method)(model, *args, **kwargs)


@jax.tree_util.register_static
class _Flags(tuple[tuple[str, Any], ...]):
    """The keyword arguments that stay Python values."""


class _Guard(EscapeGuard):
    """Also refuses a function without an array to return. An escape is the better explanation."""

    def __init__(self) -> None:
        super().__init__()
        self.returned_array = [False]

    def run(self, fn: Any, trace: Any) -> Any:
        staged = super().run(fn, trace)
        if not self.returned_array[0]:
            raise no_array_error("model")
        return staged


class Predictor:
    """A compiled model and its weights. Make one with `inference`. Threads may share it.

    Examples:
        >>> import numpy as np, safetrain
        >>> predict = safetrain.inference(lambda w, x: w * x, 2.0)
        >>> predict.update(3.0)
        >>> predict.batched(np.ones(3), batch_size=2).tolist()
        [3.0, 3.0, 3.0]
        >>> predict.close()
    """

    def __init__(
        self, apply: Callable[..., Any], variables: Any, options: dict[str, Any], name: str
    ) -> None:
        packing, guard = Packing(variables), _Guard()
        returned_array = guard.returned_array

        def predict(weights: Any, flags: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = apply(
                packing.unpack(weights), *args, **{**options, **dict(flags or ()), **kwargs}
            )
            returned_array[0] = any(map(is_array, jax.tree.leaves(result)))
            return result

        predict.__name__ = predict.__qualname__ = name
        self._packing, self._lock = packing, threading.RLock()
        # One attribute, so that a call sees all of an update or a close, or none of it.
        self._open: tuple[Callable[..., Any], tuple[jax.Array, ...]] | None
        dispatcher = Dispatcher(Policy(shares=False), guard, lock=self._lock)
        self._open = dispatcher.bind(predict), packing.load(variables)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's result, as JAX arrays. Keyword booleans and strings stay Python values."""
        predict, weights = self._open or self._closed()
        flags = None
        if kwargs:
            names = sorted(name for name, value in kwargs.items() if isinstance(value, bool | str))
            flags = _Flags((name, kwargs.pop(name)) for name in names) or None
        try:
            return predict(weights, flags, *args, **kwargs)
        except (RuntimeError, ValueError) as error:
            if any(array.is_deleted() for array in weights):
                raise ClosedError(
                    "The predictor's weights were deleted. It shares the arrays that it was "
                    "given, and a step has since donated them. Call update(new_variables)."
                ) from error
            raise

    def batched(self, data: Any, batch_size: int = 256, *, progress: bool | None = None) -> Any:
        """Predict for data of any length with one compiled shape, and return NumPy arrays.

        The last batch is padded, so a row's result must not depend on the other rows.

        Args:
            data: The model's one input, as a pytree of arrays or an iterator of such batches.
            batch_size: The number of rows in each call.
            progress: Whether to show a bar. By default, only on a terminal.
        """
        if self._open is None:
            self._closed()
        check_count("batch_size", batch_size)
        total = None if is_loader(data) else count_examples(data, "data")
        batches = fixed_batches(data if total is None else [data], batch_size)
        with progress_bar("predicting", total, progress) as advance:
            return gather(((self(x), count) for x, count in batches), batch_size, total, advance)

    def update(self, variables: Any) -> None:
        """Swap in weights of the same shapes and dtypes, or an NNX module's, without compiling."""
        if isinstance(variables, nnx.Module):
            with collected():
                variables = nnx.state(variables)
        with self._lock:
            predict, _ = self._open or self._closed()
            self._open = predict, self._packing.load(variables)

    def close(self) -> None:
        """Let go of the weights and the compiled programs. Dropping the predictor does too."""
        with self._lock:
            self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _closed(self) -> Any:
        raise ClosedError("This predictor is closed. Make a new one with safetrain.inference.")
