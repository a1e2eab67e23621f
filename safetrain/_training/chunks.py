"""A chunk is the data of one dispatch: the batches of one or more steps."""

from typing import NamedTuple

import jax
import numpy as np

from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError

_CHUNK_BYTES = 1 << 20


class ShortSteps(NamedTuple):
    """The steps of a chunk that end an epoch, with fewer examples than the others.

    Attributes:
        slots: For each step of the chunk, its slot in `groups`, or -1 if it is a full step.
    """

    groups: list[PyTree]
    slots: np.ndarray


class Chunk(NamedTuple):
    """The data of one or more optimizer steps.

    A chunk has a slot for each step. Slots past the last step are never read; they let a
    part-filled chunk run the same program as a full one.

    Attributes:
        groups: For each size of batch in a step, arrays of shape `(slots, batches, size, ...)`.
        examples: The number of examples in each step.
        table: If not None, all of the data, and each group is an array of its row numbers.
    """

    groups: list[PyTree]
    examples: np.ndarray
    short: ShortSteps | None = None
    table: PyTree | None = None


class Grouping(NamedTuple):
    """How many steps go into a chunk.

    Attributes:
        most: The most steps that the size of the model and of its metrics allows.
        fills: Every chunk must be full, since its loop has a fixed length.
        gathers: The device may pick rows out of a table.
    """

    most: int = 1
    fills: bool = False
    gathers: bool = False

    def capacity(self, step_bytes: int, usual: int) -> int:
        """The slots of a chunk, if `usual` steps of that size follow each other without a pause."""
        most = max(1, min(self.most, _CHUNK_BYTES // max(step_bytes, 1)))
        # Equal parts leave the fewest steps over, which then go one by one.
        return usual // -(-usual // most) if self.fills else most


def check_dtype(leaf: jax.Array | np.ndarray, name: str) -> None:
    if getattr(leaf.dtype, "kind", "") in tuple("OSUMm"):
        raise InvalidArgumentError(
            f"{name} has an array of dtype {leaf.dtype}. Encode it as numbers."
        )
