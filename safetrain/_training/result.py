"""What `fit` returns."""

import dataclasses
from typing import Any

from safetrain._types import PyTree


@dataclasses.dataclass(frozen=True)
class FitResult:
    """The outcome of `fit` or `load_checkpoint`. It refers to no data, closure or program.

    Attributes:
        params: The trained parameters, in the form given. For NNX, a new module.
        history: For `"loss"` and each metric, its mean over each epoch, or over each
            `eval_every` steps. With validation data, the same again under `"val_loss"` and so on.
            Each is a float, or a NumPy array for a metric such as a confusion matrix.
        model_state: The final `model_state`, if one was given.
        steps: The number of optimizer steps taken.
        best_epoch: With `patience`, the index in `history` of the entry that `params` is from.
        opt_state: With `keep_opt_state`, the optimizer's state that goes with `params`.

    Examples:
        >>> import numpy as np, safetrain
        >>> loss_fn = lambda w, batch: ((w - batch) ** 2).mean()
        >>> result = safetrain.fit(loss_fn, 0.0, safetrain.optax.sgd(0.25), np.ones(8))
        >>> float(result.params), result.steps
        (0.5, 1)
    """

    params: PyTree
    history: dict[str, list[Any]]
    model_state: PyTree = None
    steps: int = 0
    best_epoch: int | None = None
    opt_state: PyTree = None
