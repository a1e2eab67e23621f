"""A chunk is the data of one dispatch: the batches of one or more steps."""

from typing import Any, NamedTuple

import numpy as np

from safetrain.errors import InvalidArgumentError

_CHUNK_BYTES = 1 << 20


class ShortSteps(NamedTuple):
    """The steps of a chunk that end an epoch, with fewer examples than the others.

    Attributes:
        slots: For each step of the chunk, its slot in `groups`, or -1 if it is a full step.
    """

    groups: list[Any]
    slots: Any


class Chunk(NamedTuple):
    """The data of one or more optimizer steps.

    Each leaf of each group has the shape `(capacity, batches, batch size, ...)`. Slots past the
    last step are never read; they let a part-filled chunk run the same program as a full one.

    Attributes:
        examples: How many each step has.
        table: If not None, all of the data, and each group is an array of its row numbers.
    """

    groups: list[Any]
    examples: np.ndarray
    short: ShortSteps | None = None
    table: Any = None

    @property
    def steps(self) -> int:
        return len(self.examples)


class Grouping(NamedTuple):
    """How many steps go into a chunk.

    Attributes:
        most: The model's limit.
        fills: Every chunk must be full, since its loop has a fixed length.
        gathers: The device may pick rows out of a table.
    """

    most: int = 1
    fills: bool = False
    gathers: bool = False

    def capacity(self, step_bytes: int, usual: int) -> int:
        """For steps of that size, of which `usual` follow each other without a pause."""
        most = max(1, min(self.most, _CHUNK_BYTES // max(step_bytes, 1)))
        # Equal parts leave the fewest steps over, which then go one by one.
        return usual // -(-usual // most) if self.fills else most


def check_dtype(leaf: Any, name: str) -> None:
    if getattr(leaf.dtype, "kind", "") in tuple("OSUMm"):
        raise InvalidArgumentError(
            f"{name} has an array of dtype {leaf.dtype}. Encode it as numbers."
        )
