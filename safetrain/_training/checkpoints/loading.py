"""`safetrain.load_checkpoint`."""

import os
from typing import Any

import jax

from safetrain._training.checkpoints import folders, format_1
from safetrain._training.checkpoints.directory import Directory
from safetrain._training.checkpoints.format_2 import Entry
from safetrain._training.model import split_model, type_difference
from safetrain._training.placement import is_pinned, place, with_type_of
from safetrain._training.result import FitResult


def load_checkpoint(
    directory: str | os.PathLike[str],
    params: Any = None,
    *,
    model_state: Any = None,
    keep_opt_state: bool = False,
) -> FitResult:
    """What `fit` would return at its newest checkpoint, without its loss, optimizer or data.

    So with `patience`, the parameters are the best so far. Nothing in `directory` is changed.

    Args:
        directory: The `checkpoint_dir` of a fit.
        params: A model that gives the result its form and shardings. It may be abstract, as from
            `nnx.eval_shape`. Without it, the result is nested dicts of NumPy arrays.
        model_state: The same, for `model_state`. It needs `params`.
        keep_opt_state: Read the optimizer's state too, as nested dicts. `fit` takes those.

    Raises:
        CheckpointError: There is no sound checkpoint, or it is of another model.

    Examples:
        >>> import tempfile, numpy as np, safetrain
        >>> loss_fn = lambda params, batch: ((params["w"] - batch) ** 2).mean()
        >>> call = loss_fn, {"w": 0.0}, safetrain.optax.sgd(0.25), np.ones(8)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result = safetrain.fit(*call, checkpoint_dir=folder)
        ...     float(safetrain.load_checkpoint(folder, {"w": 0.0}).params["w"])
        0.5
    """
    model, given = None, dict[int, Any]()
    if params is not None:
        model, given = split_model(params, model_state, wrt=lambda path, value: True)
    forms = {} if model is None else {model.names[i]: array for i, array in given.items()}
    source = Directory(directory, "directory")
    saved = source.newest(
        lambda name: keep_opt_state or name[name[0] == "best"] != "opt_state",
    )
    if saved is None:
        raise source.refusal("it holds no checkpoint", "Pass the checkpoint_dir of a fit.")
    if saved.format == 1:
        format_1.rename(saved, model, given)
    progress = saved.progress.with_tail()
    arrays = (None if saved.progress.tail_is_best else saved.best()) or saved.latest()
    frozen = {name: entry for name, entry in saved.frozen.items() if name not in arrays}
    del saved
    parts = {name[0] for name in forms}
    stored = {name: x for name, x in (arrays | frozen).items() if name[0] in parts}
    if problem := type_difference(forms, stored):
        raise source.refusal(
            f"it is of another model, in which {problem}",
            "Pass the model that was trained, or leave params out.",
        )
    shared = {name: forms[name] for name, entry in frozen.items() if _is(forms.get(name), entry)}
    del stored
    arrays |= shared | source.read_frozen({n: x for n, x in frozen.items() if n not in shared})

    formed = {name: _like(form, arrays.pop(name)) for name, form in forms.items()}
    found = folders.nested(arrays)
    if model is not None:
        numbered = dict(enumerate(formed[name] for name in model.names))
        found["params"], state = model.join(numbered)
        found.setdefault("model_state", state)
    return FitResult(
        params=found["params"],
        history=progress.history,
        model_state=found.get("model_state"),
        steps=progress.steps,
        best_epoch=progress.best_epoch,
        opt_state=found.get("opt_state") if keep_opt_state else None,
    )


def _is(form: Any, entry: Entry) -> bool:
    """Whether the caller has that frozen array already, so that it need not be read."""
    return isinstance(form, jax.Array) and Entry.of(form) == entry


def _like(form: Any, array: Any) -> jax.Array:
    is_abstract = isinstance(form, jax.ShapeDtypeStruct)
    sharding = form.sharding if is_abstract or is_pinned(form) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        sharding = None
    return place(with_type_of(form, array), sharding)
