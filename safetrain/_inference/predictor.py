"""`safetrain.inference`."""

import threading
from collections.abc import Iterable
from typing import NamedTuple, NoReturn, Self, overload

import flax.linen as nn

from safetrain._compile.cache import ProgramHolder
from safetrain._compile.call import any_deleted
from safetrain._inference.batching import fixed_batches, gather
from safetrain._inference.carrier import Carrier
from safetrain._inference.compiled import (
    ChangesState,
    CompiledModel,
    PredictorSetup,
    StaticTuple,
    compile_model,
)
from safetrain._inference.template import split, split_update
from safetrain._inference.weights import PackedWeights, Packing
from safetrain._models.calling import NOT_GIVEN, ChangedInputs, Forward, forward_and_variables
from safetrain._support import check_count, count_examples, is_loader, progress_bar
from safetrain._types import Function, PyTree
from safetrain.errors import ClosedError


@overload
def inference(
    model: nn.Module | Function, variables: PyTree, /, **options: object
) -> "Predictor": ...
@overload
def inference(model: PyTree, /, **options: object) -> "Predictor": ...
def inference(model: PyTree, variables: PyTree = NOT_GIVEN, /, **options: object) -> "Predictor":
    """Compile `model` for prediction, with its weights held on the device.

    What a call changes, such as a KV cache or random state, is carried to the next call, in the
    predictor's own copy. `model` and `variables` are left untouched.

    Args:
        model: A Linen module, an NNX or Equinox module (run in eval mode), or a function called as
            `model(variables, *inputs)`.
        variables: The Linen variables or the function's parameters. Other modules have their own.
        **options: Passed to every call, such as `method` or `train=False`.

    Examples:
        >>> import flax.linen as nn, jax, numpy as np, safetrain
        >>> model, x = nn.Dense(2), np.ones((5, 3), "float32")
        >>> with safetrain.inference(model, model.init(jax.random.key(0), x)) as predict:
        ...     predict(x).shape
        (5, 2)
    """
    forward, variables = forward_and_variables(model, variables, options)
    return Predictor(forward, variables, getattr(model, "__qualname__", type(model).__name__))


class _Loaded(NamedTuple):
    """An open predictor, as one value, so that a call sees all of an update or none of it.

    Attributes:
        predict: `compiled.pure` until a call is seen to change the model, and then a `Carrier`.
    """

    predict: Function
    weights: PackedWeights
    compiled: CompiledModel

    def restarted(self) -> "_Loaded":
        """With a new carrier, since a call that has read older weights may wait for the old one."""
        if isinstance(self.predict, Carrier):
            return self._replace(predict=self.predict.restarted())
        return self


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

    def __init__(self, forward: Forward, variables: PyTree, name: str) -> None:
        template, weights = split(variables)
        packing, self._lock = Packing(weights), threading.RLock()
        setup = PredictorSetup(forward, name, packing, self._lock, ProgramHolder())
        compiled = compile_model(setup, template)
        self._open: _Loaded | None = _Loaded(compiled.pure, packing.load(weights), compiled)

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """The model's result, as JAX arrays. Keyword booleans and strings stay Python values."""
        loaded = self._open or self._closed()
        if kwargs:
            kwargs |= {k: StaticTuple([v]) for k, v in kwargs.items() if isinstance(v, bool | str)}
        try:
            result = loaded[0](loaded[1], *args, **kwargs)
            return result.written_to((args, kwargs)) if type(result) is ChangedInputs else result
        except ChangesState as change:
            changed = change.names
        except (RuntimeError, ValueError) as error:
            if any_deleted(loaded.weights):
                raise ClosedError(
                    "The predictor's weights were deleted. It shares the arrays that it was "
                    "given, and a step has since donated them. Call update(new_variables)."
                ) from error
            raise
        with self._lock:
            loaded = self._open or self._closed()
            if not isinstance(loaded.predict, Carrier):
                self._open = loaded._replace(predict=Carrier(loaded.compiled, changed))
        return self(*args, **kwargs)

    def batched(
        self,
        data: PyTree | Iterable[PyTree],
        batch_size: int = 256,
        *,
        progress: bool | None = None,
    ) -> PyTree:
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

    def update(self, variables: PyTree) -> None:
        """Swap in new variables or a new module, with the same shapes and dtypes.

        Carried state starts again from theirs. If their static fields differ, the model is traced
        again, and compiled if it then computes something else.
        """
        with self._lock:
            loaded = self._open or self._closed()
            setup, old = loaded.compiled.setup, loaded.compiled.template
            template, weights = split_update(variables, old, setup.packing.types)
            packed = setup.packing.load(weights)
            if template == old:
                self._open = loaded._replace(weights=packed).restarted()
            else:
                compiled = compile_model(setup, template)
                self._open = _Loaded(compiled.pure, packed, compiled)

    def reset(self) -> None:
        """Put carried state, such as a KV cache, back to what the predictor was last given."""
        with self._lock:
            self._open = (self._open or self._closed()).restarted()

    def close(self) -> None:
        """Let go of the weights and the compiled programs. Dropping the predictor does too."""
        with self._lock:
            self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _closed(self) -> NoReturn:
        raise ClosedError("This predictor is closed. Make a new one with safetrain.inference.")
