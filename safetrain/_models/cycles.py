"""Free the arrays that NNX's graph functions leave in reference cycles.

`flatten_to_sequence`, which is behind `nnx.merge` and every filter, recurses through a closure that
refers to itself and to all that it has found. Device memory does not prompt the collector, so those
arrays can stay for many steps.
"""

import contextlib
import gc
import sys
import traceback
import types
from collections.abc import Iterator

from safetrain._heap import tracked_objects
from safetrain._jax.traces import is_staging
from safetrain._models.optional_nnx import nnx

_MOST_SEARCHED = 200_000


@contextlib.contextmanager
def freeing_cycles() -> Iterator[None]:
    """Collect the young generations after the block, which is cheap. A trace has no arrays."""
    if is_staging():
        yield
        return
    if not gc.isenabled():  # The user has asked that no collection run their finalizers.
        try:
            yield
        finally:
            _break_cycles()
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


def _break_cycles() -> None:
    """Empty the cells of the closures that have finished, and touch nothing else."""
    if gc.get_count()[0] > _MOST_SEARCHED:  # Without collections, all objects stay young.
        return
    inner = nnx.traversals.flatten_to_sequence.__code__.co_consts
    functions = tracked_objects({types.FunctionType}, [0])
    is_running = _runs_in_any_thread(nnx.traversals.flatten_to_sequence.__code__)
    for function in () if is_running else functions:
        if any(function.__code__ is code for code in inner):
            for cell in function.__closure__ or ():
                cell.cell_contents = None


def _runs_in_any_thread(code: types.CodeType) -> bool:
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code is code for stack in stacks for frame, _ in stack)


def _let_python_collect() -> None:
    """Python considers a full collection only when its count of new objects overflows.

    `freeing_cycles` resets that count, so in a loop of small steps old garbage would never go.
    """
    if gc.get_count()[2] > gc.get_threshold()[2]:
        _ = [{i} for i in range(min(gc.get_threshold()[0], 10_000) + 1)]
