"""Read format 1, in which arrays are numbered and have no checksums.

Its record lists each array's path and type, in order. A path starts with `trainable`, `rest` or
`opt_state`. After those arrays come the best epoch's `trainable` and `rest`, if there is one.
"""

import json
import re
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from safetrain._models.cycles import freeing_cycles
from safetrain._models.optional_nnx import nnx
from safetrain._support import is_inexact
from safetrain._training.checkpoints import folders
from safetrain._training.checkpoints.format_2 import Checkpoint
from safetrain._training.history import Progress
from safetrain._training.model import ArrayName, Model, Numbered
from safetrain._types import PyTree

FIELDS = {"format", "types", "settings", "progress"}


def read(folder: epath.Path, record: folders.Json) -> Checkpoint:
    """The checkpoint, with arrays named `(path,)` and `("best", path)`. See `rename`."""
    progress = Progress.from_json(record["progress"])
    listed: list[tuple[ArrayName, str]] = [((path,), kind) for path, kind in record["types"]]
    if progress.best_epoch is not None:
        listed += [(("best", *name), kind) for name, kind in listed if _is_of_model(name[0])]
    empty = {i: array for i, (_, kind) in enumerate(listed) if (array := _empty(kind)) is not None}
    stored = folders.read_arrays(folder, [(str(i),) for i in range(len(listed)) if i not in empty])
    arrays = {
        name: empty[i] if i in empty else stored[str(i),]
        for i, (name, _) in enumerate(listed)
        if name[-1] not in ("step", "key_data")
    }
    settings = {"eval_every": None, **record["settings"]}
    del settings["the number of examples"]
    return Checkpoint(arrays, {}, progress, settings, {}, format=1)


def rename(
    checkpoint: Checkpoint,
    model: Model | None,
    arrays: Numbered,
    opt_state: Iterable[ArrayName] = (),
) -> None:
    """Give the arrays of `checkpoint` the names that they have in format 2."""
    numbers = {} if model is None else _numbers(model, arrays)
    names = {"/".join(name): name for name in opt_state}
    untrained: tuple[str, ...] = ()
    if model is not None:
        names |= {path: model.names[i] for path, i in numbers.items()}
        # BatchNorm's statistics had optimizer state too, in a module that was inside a pytree.
        untrained = tuple(
            path.removeprefix("trainable")
            for path, i in numbers.items()
            if path.startswith("trainable/") and i not in model.trained
        )
    checkpoint.arrays = {
        (*old[:-1], *(names.get(old[-1]) or _likely_name(old[-1]))): array
        for old, array in checkpoint.arrays.items()
        if old[-1] in names or not old[-1].endswith(untrained)
    }


def _numbers(model: Model, arrays: Numbered) -> dict[str, int]:
    """Take the model apart as format 1 did, with markers in the places of its arrays."""
    markers = {i: np.empty(0) for i in arrays}
    number = {id(marker): i for i, marker in markers.items()}
    params, model_state = model.join(markers)
    rest: PyTree
    if isinstance(params, nnx.Module):
        with freeing_cycles():
            variables, rest = nnx.state(params, nnx.Param, ...)
        trainable = nnx.as_pure(variables)
    else:
        floats = {id(markers[i]) for i, array in arrays.items() if is_inexact(array)}
        trainable = jax.tree.map(lambda x: x if id(x) in floats else None, params)
        others = [x for x in jax.tree.leaves(params) if id(x) in number and id(x) not in floats]
        rest = others, model_state
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): number[id(marker)]
        for path, marker in jax.tree.leaves_with_path({"trainable": trainable, "rest": rest})
        if id(marker) in number
    }


def _likely_name(path: str) -> ArrayName:
    """A name guessed without the model. Format 1 kept no path for a pytree's integer arrays."""
    if found := re.fullmatch(r"rest/0/(\d+)", path):
        return "params", f"unnamed_{found[1]}"
    first, *keys = path.split("/")
    if first == "rest" and keys[0] == "1":
        return "model_state", *keys[1:]
    if first == "rest":
        return "params", *(keys[:-1] if keys[-1] == "value" else keys)
    return "params" if first == "trainable" else first, *keys


def _is_of_model(path: str) -> bool:
    return path.partition("/")[0] in ("trainable", "rest")


def _empty(kind: str) -> np.ndarray | None:
    """The array of a type such as `float32[0, 3]`, which has no elements and was not stored."""
    dtype, _, sizes = kind.partition("[")
    shape = json.loads("[" + sizes)
    return None if all(shape) else np.empty(shape, jnp.dtype(dtype))
