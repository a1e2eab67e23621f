"""`safetrain.load_checkpoint`."""

import os

import jax
from jax.typing import ArrayLike

from safetrain._support import committed_sharding
from safetrain._training.checkpoints import folders, format_1
from safetrain._training.checkpoints.directory import Directory
from safetrain._training.digests import ArrayInfo
from safetrain._training.model import ArrayName, split_model, type_difference
from safetrain._training.placement import place, with_type_of
from safetrain._training.result import FitResult
from safetrain._types import PyTree


def load_checkpoint(
    directory: str | os.PathLike[str],
    params: PyTree = None,
    *,
    model_state: PyTree = None,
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
    model, given = None, dict[int, jax.Array]()
    if params is not None:
        model, given = split_model(params, model_state, wrt=lambda path, value: True)
    templates = {} if model is None else {model.names[i]: array for i, array in given.items()}
    source = Directory(directory, "directory")
    saved = source.newest(lambda name: keep_opt_state or name[name[0] == "best"] != "opt_state")
    if saved is None:
        raise source.refusal("it holds no checkpoint", "Pass the checkpoint_dir of a fit.")
    if saved.format == 1:
        format_1.rename(saved, model, given)
    progress = saved.progress
    arrays: dict[ArrayName, ArrayLike] = {}
    arrays |= (None if progress.tail_is_best else saved.best()) or saved.latest()
    frozen = {name: info for name, info in saved.frozen.items() if name not in arrays}
    del saved  # So that each host array is freed as soon as it is on the device.
    parts = {name[0] for name in templates}
    stored = {name: x for name, x in (arrays | frozen).items() if name[0] in parts}
    if problem := type_difference(templates, stored):
        raise source.refusal(
            f"it is of another model, in which {problem}",
            "Pass the model that was trained, or leave params out.",
        )
    del stored
    for name, info in frozen.items():  # A frozen array that the caller has already is not read.
        if isinstance(own := templates.get(name), jax.Array) and ArrayInfo.of(own) == info:
            arrays[name] = own
    arrays |= source.read_frozen({name: x for name, x in frozen.items() if name not in arrays})

    placed = [_placed_as(template, arrays.pop(name)) for name, template in templates.items()]
    found = folders.nested(arrays)
    if model is not None:
        found["params"], state = model.join(dict(enumerate(placed)))
        found.setdefault("model_state", state)
    opt_state = found.get("opt_state") if keep_opt_state else None
    return progress.result(found["params"], found.get("model_state"), opt_state)


def _placed_as(template: object, array: ArrayLike) -> jax.Array:
    """`array` with the sharding of `template`, which may be abstract."""
    sharding = template.sharding if isinstance(template, jax.ShapeDtypeStruct) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        sharding = None
    return place(with_type_of(template, array), sharding or committed_sharding(template))
