"""A chunk is the data of one dispatch: the batches of one or more steps."""

from typing import Any, NamedTuple

from safetrain.errors import InvalidArgumentError

_CHUNK_BYTES = 1 << 20


class Chunk(NamedTuple):
    """The data of `steps` optimizer steps, each of `examples` examples.

    Each leaf of each group has the shape `(capacity, batches, batch size, ...)`. Slots past `steps`
    are never read; they let a part-filled chunk run the same program as a full one.
    """

    groups: list[Any]
    steps: int
    examples: int


class Grouping(NamedTuple):
    """How many steps go into a chunk.

    Attributes:
        most: The model's limit.
        fills: Every chunk must be full, since its loop has a fixed length.
    """

    most: int = 1
    fills: bool = False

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
