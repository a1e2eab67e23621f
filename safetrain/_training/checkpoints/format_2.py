"""Formats 2 and 3: arrays under their own names, and a checksum of everything.

They have one layout. The record of format 3 says more about the call, and names its own folder.
"""

import dataclasses
import json
import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from etils import epath

from safetrain._training.checkpoints import folders
from safetrain._training.digests import of_array
from safetrain._training.history import Progress
from safetrain._training.model import Name
from safetrain._training.placement import host_view

FORMAT = 3
_PART_BYTES = 1 << 25
_SETTINGS_BEFORE_3 = {"drop_last": False, "monitor": "val_loss", "mode": "min"}


class Damaged(Exception):
    """A folder does not hold what was written to it."""


class Entry(NamedTuple):
    """What a record says about one array."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    checksum: int

    @classmethod
    def of(cls, array: Any) -> "Entry":
        host = host_view(array)
        return cls(host.dtype, host.shape, of_array(host))


@dataclasses.dataclass
class Checkpoint:
    """A fit at one step, on the host.

    Attributes:
        arrays: Under `params`, `model_state` and `opt_state`. Under `best`, the same again from
            the best entry of the history, unless that is this step.
        frozen: The arrays that `wrt` leaves out, as they were at the start. They have a folder
            of their own.
        settings: The arguments that must not change when the run resumes.
        digests: Of what may.
    """

    arrays: dict[Name, np.ndarray]
    frozen: dict[Name, Entry]
    progress: Progress
    settings: dict[str, Any]
    digests: dict[str, Any]
    format: int = FORMAT

    def __post_init__(self) -> None:
        self.settings = _SETTINGS_BEFORE_3 | self.settings

    def part(self, *prefix: str) -> dict[Name, np.ndarray]:
        """The arrays whose names start with `prefix`, without it."""
        length = len(prefix)
        return {name[length:]: x for name, x in self.arrays.items() if name[:length] == prefix}

    def latest(self) -> dict[Name, np.ndarray]:
        return {name: x for name, x in self.arrays.items() if name[0] != "best"}

    def best(self) -> dict[Name, np.ndarray] | None:
        return self.latest() if self.progress.is_at_best() else self.part("best") or None


def write(folder: epath.Path, checkpoint: Checkpoint) -> None:
    entries = {name: Entry.of(array) for name, array in checkpoint.arrays.items()}
    record = _sealed(
        arrays=_rows(entries),
        frozen=_rows(checkpoint.frozen),
        progress=checkpoint.progress.to_json(),
        folder=folder.name,
        settings=checkpoint.settings,
        digests=checkpoint.digests,
    )
    step = {("step",): np.asarray(checkpoint.progress.steps)}
    folders.write(folder, checkpoint.arrays | step, record)


def read(folder: epath.Path, record: Any, is_wanted: Callable[[Name], bool]) -> Checkpoint:
    check_seal(record)
    wanted = {name: entry for name, entry in entries(record["arrays"]).items() if is_wanted(name)}
    return Checkpoint(
        arrays=read_verified(folder, wanted),
        frozen=entries(record["frozen"]),
        progress=Progress.from_json(record["progress"]),
        settings=record["settings"],
        digests=record["digests"],
        format=record["format"],
    )


def write_frozen(
    folder: epath.Path, arrays: dict[Name, np.ndarray], frozen: dict[Name, Entry]
) -> None:
    folders.write(folder, arrays | {("step",): np.asarray(0)}, _sealed(arrays=_rows(frozen)))


def verify(folder: epath.Path) -> dict[Name, Entry]:
    """What its record lists. Raises unless all of that can be read back."""
    check_seal(record := folders.read_record(folder))
    listed, part, size = entries(record["arrays"]), {}, 0
    for name, entry in listed.items():  # In parts, so as not to hold a second copy.
        part[name], size = entry, size + math.prod(entry.shape) * entry.dtype.itemsize
        if size >= _PART_BYTES:
            read_verified(folder, part)
            part, size = {}, 0
    read_verified(folder, part)
    return listed


def read_verified(folder: epath.Path, wanted: dict[Name, Entry]) -> dict[Name, np.ndarray]:
    stored = folders.read_arrays(folder, [name for name, x in wanted.items() if all(x.shape)])
    for name, entry in wanted.items():
        if not all(entry.shape):
            stored[name] = np.empty(entry.shape, entry.dtype)
        if Entry.of(stored[name]) != entry:
            raise Damaged(f"{'/'.join(name)} does not match its checksum")
    return stored


def entries(rows: Iterable[Any]) -> dict[Name, Entry]:
    return {
        tuple(row["name"]): Entry(jnp.dtype(row["dtype"]), tuple(row["shape"]), row["crc32"])
        for row in rows
    }


def check_seal(record: dict[str, Any]) -> None:
    if record.get("crc32") != _sealed(**{k: v for k, v in record.items() if k != "crc32"})["crc32"]:
        raise Damaged("its record does not match its checksum")


def _sealed(**fields: Any) -> dict[str, Any]:
    record = {"format": FORMAT, "writer": "safetrain", **fields}
    return {**record, "crc32": zlib.crc32(json.dumps(record, sort_keys=True).encode())}


def _rows(entries: dict[Name, Entry]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": entry.dtype.name, "shape": entry.shape, "crc32": entry.checksum}
        for name, entry in entries.items()
    ]
