"""`safetrain.inference`."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from safetrain._compile.cache import Holder
from safetrain._compile.specialization import any_deleted
from safetrain._inference.batching import fixed_batches, gather
from safetrain._inference.carrier import Carrier
from safetrain._inference.compiled import ChangesState, Compiled, Recipe, Static, compile_model
from safetrain._inference.inputs import ChangedInputs
from safetrain._inference.models import NOT_GIVEN, Apply, apply_and_variables
from safetrain._inference.template import Name, split, split_update
from safetrain._inference.weights import Arguments, Packing
from safetrain._nnx.optional import nnx
from safetrain._support import check_count, count_examples, is_loader, progress_bar
from safetrain.errors import ClosedError


def inference(model: Any, variables: Any = NOT_GIVEN, /, **options: Any) -> "Predictor":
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
    apply, variables = apply_and_variables(model, variables)
    name = getattr(model, "__qualname__", type(model).__name__)
    return Predictor(apply, variables, options, name, isinstance(model, nnx.Module))


class _Loaded(NamedTuple):
    """One value, so that a call sees all of an update or a close, or none of it.

    Attributes:
        predict: `pure`, until a call is seen to change the model, and from then on a `Carrier`.
    """

    predict: Callable[..., Any]
    weights: Arguments
    recipe: Recipe
    compiled: Compiled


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
        self,
        apply: Apply,
        variables: Any,
        options: dict[str, Any],
        name: str,
        sets_eval_mode: bool = False,
    ) -> None:
        template, weights = split(variables)
        packing, self._lock = Packing(weights), threading.RLock()
        recipe = Recipe(apply, options, name, sets_eval_mode, packing, self._lock, Holder())
        compiled = compile_model(recipe, template)
        self._open: _Loaded | None
        self._open = _Loaded(compiled.pure, packing.load(weights), recipe, compiled)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's result, as JAX arrays. Keyword booleans and strings stay Python values."""
        loaded = self._open or self._closed()
        flags = None
        if kwargs:
            names = sorted(name for name, value in kwargs.items() if isinstance(value, bool | str))
            flags = Static((name, kwargs.pop(name)) for name in names) or None
        try:
            result = loaded[0](loaded[1], flags, *args, **kwargs)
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
        self._start_carrying(changed)
        return self(*args, **dict(flags or ()), **kwargs)

    def _start_carrying(self, names: list[Name]) -> None:
        with self._lock:
            loaded = self._open or self._closed()
            if not isinstance(loaded.predict, Carrier):
                carrier = Carrier(loaded.recipe, loaded.compiled, names)
                self._open = loaded._replace(predict=carrier)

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
        """Swap in new variables or a new module, with the same shapes and dtypes.

        Carried state starts again from theirs. If their static fields differ, the model is traced
        again, and compiled if it then computes something else.
        """
        with self._lock:
            loaded = self._open or self._closed()
            packing = loaded.recipe.packing
            template, weights = split_update(variables, loaded.compiled.template, packing.types)
            loaded = loaded._replace(weights=packing.load(weights))
            if template != loaded.compiled.template:
                compiled = compile_model(loaded.recipe, template)
                loaded = loaded._replace(predict=compiled.pure, compiled=compiled)
            elif isinstance(loaded.predict, Carrier):
                # A new one, since a call that has read the old weights may be waiting for the old.
                loaded = loaded._replace(predict=loaded.predict.restarted())
            self._open = loaded

    def reset(self) -> None:
        """Put carried state, such as a KV cache, back to what the predictor was last given."""
        with self._lock:
            loaded = self._open or self._closed()
            if isinstance(loaded.predict, Carrier):
                self._open = loaded._replace(predict=loaded.predict.restarted())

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
