"""Formats 2 and 3: arrays under their own names, and a checksum of everything.

They have one layout. The record of format 3 says more about the call, and names its own folder.
"""

import dataclasses
import json
import math
import zlib
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from etils import epath

from safetrain._training.checkpoints import folders
from safetrain._training.checkpoints.folders import Json
from safetrain._training.digests import ArrayInfo, ArrayInfos
from safetrain._training.history import Progress
from safetrain._training.model import ArrayName, HostArrays

FORMAT = 3
_PART_BYTES = 1 << 25
_SETTINGS_BEFORE_3 = {"drop_last": False, "monitor": "val_loss", "mode": "min"}


@dataclasses.dataclass
class Checkpoint:
    """A fit at one step, on the host.

    Attributes:
        arrays: Under `params`, `model_state` and `opt_state`. Under `best`, the same again from
            the best entry of the history, unless that is this step.
        frozen: The arrays that `wrt` leaves out, as they were at the start. They have a folder
            of their own.
        settings: The arguments that must not change when the run resumes.
        digests: The digests of what may change when the run resumes.
    """

    arrays: HostArrays
    frozen: ArrayInfos
    progress: Progress
    settings: dict[str, object]
    digests: dict[str, str | int]
    format: int = FORMAT

    def __post_init__(self) -> None:
        self.settings = _SETTINGS_BEFORE_3 | self.settings

    def latest(self) -> HostArrays:
        return {name: x for name, x in self.arrays.items() if name[0] != "best"}

    def best(self) -> HostArrays | None:
        if self.progress.is_at_best():
            return self.latest()
        return {name[1:]: x for name, x in self.arrays.items() if name[0] == "best"} or None


def write(folder: epath.Path, checkpoint: Checkpoint) -> None:
    record = _sealed(
        arrays=_to_rows({name: ArrayInfo.of(x) for name, x in checkpoint.arrays.items()}),
        frozen=_to_rows(checkpoint.frozen),
        progress=checkpoint.progress.to_json(),
        folder=folder.name,
        settings=checkpoint.settings,
        digests=checkpoint.digests,
    )
    step = {("step",): np.asarray(checkpoint.progress.steps)}
    folders.write(folder, checkpoint.arrays | step, record)


def read(folder: epath.Path, record: Json, is_wanted: Callable[[ArrayName], bool]) -> Checkpoint:
    _check_seal(record)
    wanted = {name: info for name, info in _from_rows(record["arrays"]).items() if is_wanted(name)}
    return Checkpoint(
        arrays=read_verified(folder, wanted),
        frozen=_from_rows(record["frozen"]),
        progress=Progress.from_json(record["progress"]),
        settings=record["settings"],
        digests=record["digests"],
        format=record["format"],
    )


def write_frozen(folder: epath.Path, arrays: HostArrays, infos: ArrayInfos) -> None:
    folders.write(folder, arrays | {("step",): np.asarray(0)}, _sealed(arrays=_to_rows(infos)))


def verify(folder: epath.Path) -> ArrayInfos:
    """The arrays that the record of `folder` lists. Raises unless all of them can be read back."""
    _check_seal(record := folders.read_record(folder))
    listed, part, size = _from_rows(record["arrays"]), {}, 0
    for name, info in listed.items():  # In parts, so as not to hold a second copy.
        part[name], size = info, size + math.prod(info.shape) * info.dtype.itemsize
        if size >= _PART_BYTES:
            read_verified(folder, part)
            part, size = {}, 0
    read_verified(folder, part)
    return listed


def read_verified(folder: epath.Path, wanted: ArrayInfos) -> HostArrays:
    stored = folders.read_arrays(folder, [name for name, x in wanted.items() if all(x.shape)])
    for name, info in wanted.items():
        if not all(info.shape):
            stored[name] = np.empty(info.shape, info.dtype)
        if ArrayInfo.of(stored[name]) != info:
            raise ValueError(f"{'/'.join(name)} does not match its checksum")
    return stored


def _check_seal(record: Json) -> None:
    if record.get("crc32") != _sealed(**{k: v for k, v in record.items() if k != "crc32"})["crc32"]:
        raise ValueError("its record does not match its checksum")


def _sealed(**fields: object) -> Json:
    """A record of `fields`, with a checksum of its own."""
    record = {"format": FORMAT, "writer": "safetrain", **fields}
    return {**record, "crc32": zlib.crc32(json.dumps(record, sort_keys=True).encode())}


def _to_rows(infos: ArrayInfos) -> list[Json]:
    return [
        {"name": name, "dtype": info.dtype.name, "shape": info.shape, "crc32": info.checksum}
        for name, info in infos.items()
    ]


def _from_rows(rows: Iterable[Json]) -> ArrayInfos:
    return {
        tuple(row["name"]): ArrayInfo(jnp.dtype(row["dtype"]), tuple(row["shape"]), row["crc32"])
        for row in rows
    }
