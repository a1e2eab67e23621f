"""Free the arrays that NNX's graph functions leave in reference cycles.

`flatten_to_sequence`, which is behind `nnx.merge` and every filter, recurses through a closure that
refers to itself and to all that it has found. Device memory does not prompt the collector, so those
arrays can stay for many steps.
"""

import contextlib
import gc
import sys
import traceback
from collections.abc import Iterator

from safetrain._jax.traces import is_staging
from safetrain._nnx.optional import nnx


@contextlib.contextmanager
def freeing_cycles() -> Iterator[None]:
    """Collect the young generations after the block, which is cheap. A trace has no arrays."""
    if is_staging():
        yield
        return
    oldest = 1

    def note_promotion(phase: str, info: dict[str, int]) -> None:
        # A cycle is garbage once Flax returns. Only a collection before that can make it old.
        nonlocal oldest
        if phase == "start" and info["generation"]:
            frames = traceback.walk_stack(sys._getframe())
            code = nnx.traversals.flatten_to_sequence.__code__
            if any(frame.f_code is code for frame, _ in frames):
                oldest = 2

    gc.callbacks.append(note_promotion)
    try:
        yield
    finally:
        gc.callbacks.remove(note_promotion)
        gc.collect(oldest)
        _let_python_collect()


def _let_python_collect() -> None:
    """Python considers a full collection only when its count of new objects overflows.

    Ours reset that count, so in a loop of small steps the user's old garbage would stay for ever.
    """
    if gc.get_count()[2] > gc.get_threshold()[2]:
        _ = [{i} for i in range(min(gc.get_threshold()[0], 10_000) + 1)]
