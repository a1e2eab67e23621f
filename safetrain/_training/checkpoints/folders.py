"""One Orbax folder, of named arrays and a JSON record. It appears whole or not at all.

Orbax's `CheckpointManager` is not used: it takes every folder in its directory for its own, and
on a bucket it deletes those that it does not recognise.
"""

import json
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from safetrain._training.model import Name

_WRITTEN = ("arrays", "_CHECKPOINT_METADATA", "commit_success.txt", "record")


def write(folder: epath.Path, arrays: dict[Name, np.ndarray], record: dict[str, Any]) -> None:
    """Make `folder`, which must not exist. Every process calls this, and the first writes."""
    # Orbax refuses an array without elements. The record has all there is to know about one.
    tree = nested({name: array for name, array in arrays.items() if array.size})
    items = {"arrays": ocp.args.PyTreeSave(tree), "record": ocp.args.JsonSave(record)}
    options = _everyone()
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add("arrays", ocp.args.PyTreeSave, _array_handler())
    registry.add(
        "record", ocp.args.JsonSave, ocp.JsonCheckpointHandler(multiprocessing_options=options)
    )
    handler = ocp.CompositeCheckpointHandler(
        handler_registry=registry,
        composite_options=ocp.CompositeOptions(multiprocessing_options=options),
    )
    with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
        checkpointer.save(folder, args=ocp.args.Composite(**items))


def remove(folder: epath.Path) -> None:
    """Delete what `write` made, and leave what the user has put beside it."""
    found = {item.name: item for item in folder.iterdir()}
    ours = [found[name] for name in _WRITTEN if name in found]
    for item in [folder] if len(ours) == len(found) else ours:
        if item.is_dir():
            item.rmtree()
        else:
            item.unlink()


def read_record(folder: epath.Path) -> Any:
    return json.loads((folder / "record" / "metadata").read_text())


def read_arrays(folder: epath.Path, names: Iterable[Name]) -> dict[Name, np.ndarray]:
    wanted = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
    args = ocp.args.PyTreeRestore(
        item=nested(dict.fromkeys(wanted, 0)), restore_args=nested(wanted), partial_restore=True
    )
    tree = _array_handler().restore(folder / "arrays", args=args) if wanted else {}
    found = jax.tree.leaves_with_path(tree)
    return {tuple(key.key for key in keys): np.asarray(array) for keys, array in found}


def is_finished(folder: epath.Path) -> bool:
    """On a bucket, a folder has its final name while it is still being written."""
    return bool(ocp.utils.is_checkpoint_finalized(folder))


def nested(named: dict[Name, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in named.items():
        node = tree
        for key in name[:-1]:
            node = node.setdefault(key, {})
        node[name[-1]] = value
    return tree


def _array_handler() -> Any:
    """It writes straight from the arrays that it is given. By default Orbax copies them twice."""
    numpy = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, numpy), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    return ocp.PyTreeCheckpointHandler(
        type_handler_registry=registry, use_compression=False, multiprocessing_options=_everyone()
    )


def _everyone() -> Any:
    """Told which processes take part, Orbax waits for them without using the devices.

    A save runs beside training, so a collective in it could interleave with a step's.
    """
    return ocp.options.MultiprocessingOptions(active_processes=set(range(jax.process_count())))
