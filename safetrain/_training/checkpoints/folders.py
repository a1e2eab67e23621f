"""One Orbax folder, of named arrays and a JSON record. It appears whole or not at all.

Orbax's `CheckpointManager` is not used: it takes every folder in its directory for its own, and
on a bucket it deletes those that it does not recognise.
"""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from safetrain._training.model import ArrayName, HostArrays
from safetrain._types import PyTree

Json = dict[str, Any]
"""The record that a folder holds beside its arrays, or an object within that record."""

_RECORD = "record/metadata"
# The path, within a folder, of each file and directory that Orbax writes for us.
_WRITTEN = re.compile(
    r"""
    _CHECKPOINT_METADATA | ((arrays|record)/)?commit_success\.txt | record(/metadata)?
    | arrays(/(_METADATA | _sharding | array_metadatas(/process_\d+)?))?
    | arrays(/ocdbt\.process_\d+)?(/(manifest\.ocdbt | d(/[0-9a-f]{32})?))?
    """,
    re.VERBOSE,
)
_PLAIN_NAME = re.compile(r"(?!.*\.__lock$)[\w .,=+@-]+", re.ASCII)


def write(folder: epath.Path, arrays: HostArrays, record: Json) -> None:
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
    with (
        plainly_named(folder) as alias,
        ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer,
    ):
        checkpointer.save(alias, args=ocp.args.Composite(**items))


@contextlib.contextmanager
def plainly_named(folder: epath.Path) -> Iterator[epath.Path]:
    """A path to `folder` that Orbax takes literally, through a temporary link if need be.

    Orbax finds what it has written by a glob, so it would lose all of `layers=[64, 64]` without an
    error. TensorStore has rules of its own for backslashes and for bytes that are not UTF-8.
    """
    if is_url(folder) or all(map(_PLAIN_NAME.fullmatch, folder.parts[1:])):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="safetrain-") as temporary:
        link = epath.Path(temporary, "link")
        os.symlink(folder.parent, link, target_is_directory=True)
        yield link / folder.name


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(re.match(r"\w+://", os.fspath(path)))


def remove(folder: epath.Path) -> None:
    """Delete what `write` made, and leave what the user has put among it."""
    # The record goes last of the files, so that a folder is still known for ours after a kill.
    ours = sorted(_contents(folder)[0], key=lambda item: _RECORD.startswith(item))
    for item in [*(folder / name for name in ours), folder]:
        if item.is_dir():
            if not any(item.iterdir()):
                item.rmdir()
        else:
            item.unlink(missing_ok=True)  # On a bucket, a directory goes with its last file.


def has_foreign_files(folder: epath.Path) -> bool:
    return bool(_contents(folder)[1])


def _contents(folder: epath.Path, within: str = "") -> tuple[list[str], list[str]]:
    """The paths in `folder` that `write` made, each directory after its contents, and the rest."""
    ours, others = [], []
    for item in (folder / within).iterdir():
        name = within + item.name
        if not _WRITTEN.fullmatch(name) or os.path.islink(item):
            others.append(name)
            continue
        inner = _contents(folder, name + "/") if item.is_dir() else ([], [])
        ours += [*inner[0], name]
        others += inner[1]
    return ours, others


def read_record(folder: epath.Path) -> Json:
    return json.loads((folder / _RECORD).read_text())


def read_arrays(folder: epath.Path, names: Iterable[ArrayName]) -> HostArrays:
    wanted = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
    args = ocp.args.PyTreeRestore(
        item=nested(dict.fromkeys(wanted, 0)), restore_args=nested(wanted), partial_restore=True
    )
    with plainly_named(folder) as alias:
        tree = _array_handler().restore(alias / "arrays", args=args) if wanted else {}
    found = jax.tree.leaves_with_path(tree)
    return {tuple(key.key for key in keys): np.asarray(array) for keys, array in found}


def is_finished(folder: epath.Path) -> bool:
    """On a bucket, a folder has its final name while it is still being written."""
    return bool(ocp.utils.is_checkpoint_finalized(folder))


def nested(named: Mapping[ArrayName, object]) -> dict[str, PyTree]:
    tree: dict[str, PyTree] = {}
    for name, value in named.items():
        node = tree
        for key in name[:-1]:
            node = node.setdefault(key, {})
        node[name[-1]] = value
    return tree


def _array_handler() -> ocp.PyTreeCheckpointHandler:
    """A handler that writes straight from the given arrays. By default Orbax copies them twice."""
    numpy = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, numpy), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    return ocp.PyTreeCheckpointHandler(
        type_handler_registry=registry, use_compression=False, multiprocessing_options=_everyone()
    )


def _everyone() -> ocp.options.MultiprocessingOptions:
    """Told which processes take part, Orbax waits for them without using the devices.

    A save runs beside training, so a collective in it could interleave with a step's.
    """
    return ocp.options.MultiprocessingOptions(active_processes=set(range(jax.process_count())))
