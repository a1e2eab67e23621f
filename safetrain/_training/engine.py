"""Run chunks on the devices, without waiting for one before sending the next."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.specialization import Policy
from safetrain._compile.staging import Staged
from safetrain._guard.guard import EscapeGuard
from safetrain._jax.convolution import with_loop_convolutions
from safetrain._training.batches import Chunk
from safetrain._training.objective import Carry, Objective
from safetrain._training.placement import Placement

# A small model saves dispatches by grouping steps. On the CPU a large one saves allocating its
# temporaries, and groups few, since a dispatch cannot be interrupted.
_SMALL_MODEL_BYTES = 1 << 22
_STEPS_IF_SMALL, _STEPS_IF_LARGE = 64, 8


class Engine:
    """Owns a fit's arrays and programs.

    Attributes:
        carry: The current state. After a step that was not finite, the state before it.
        healthy: False once a step was not finite. Later steps, already sent, then do nothing.
    """

    def __init__(self, objective: Objective, placement: Placement, carry: Carry, ahead: int):
        self.carry, self.healthy = carry, True
        small = sum(x.nbytes for x in jax.tree.leaves(carry.trainable)) <= _SMALL_MODEL_BYTES
        self.most_steps = _STEPS_IF_SMALL if small else _STEPS_IF_LARGE
        self._placement, self._ahead = placement, ahead
        self._ok = placement.copy_in(np.True_)
        training: dict[str, Any] = {"donate_argnums": (0, 1)}
        evaluation = {}
        if placement.mesh is not None:
            whole = self._ok.sharding
            training["out_shardings"] = jax.tree.map(lambda x: x.sharding, carry), whole, whole
            evaluation["out_shardings"] = whole
        branch = not _control_flow_stalls(carry.step)
        self._dispatchers = [Dispatcher(Policy(x), EscapeGuard()) for x in (training, evaluation)]
        self._train = self._dispatchers[0].bind(_named(_train, objective, branch))
        self._evaluate = self._dispatchers[1].bind(_named(_evaluate, objective))

    def train(self, chunks: Iterable[Chunk]) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """For each chunk, its examples a step and the metrics of each step that succeeded."""

        def send(chunk: Chunk) -> Any:
            groups = self._placement.batches(chunk.groups)
            self.carry, self._ok, report = self._train(
                self.carry, self._ok, groups, np.int32(chunk.steps)
            )
            return report

        for steps, examples, (done, metrics) in self._pipeline(send, chunks):
            self.healthy = bool(done == steps)
            yield examples, {name: values[:done] for name, values in metrics.items()}
            if not self.healthy:
                return

    def evaluate(self, chunks: Iterable[Chunk]) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        index = 0

        def send(chunk: Chunk) -> Any:
            nonlocal index
            index += 1
            return self._evaluate(
                self.carry, self._placement.batches(chunk.groups), np.int32(index)
            )

        for _, examples, metrics in self._pipeline(send, chunks):
            yield examples, metrics

    def _pipeline(self, send: Callable[[Chunk], Any], chunks: Iterable[Chunk]) -> Iterator[Any]:
        waiting: collections.deque[Any] = collections.deque()
        for chunk in chunks:
            with self._placement.active():
                waiting.append((chunk.steps, chunk.examples, send(chunk)))
            if len(waiting) > self._ahead:
                yield _fetch(*waiting.popleft())
        while waiting:
            yield _fetch(*waiting.popleft())

    def release(self) -> None:
        """Free every array, whatever still refers to it."""
        for array in jax.tree.leaves((self.carry, self._ok)):
            if not array.is_deleted():
                array.delete()
        for dispatcher in self._dispatchers:
            dispatcher.clear()


def _control_flow_stalls(array: jax.Array) -> bool:
    """On a GPU, the host waits for each branch's or loop's condition, and cannot work ahead."""
    return any(device.platform == "gpu" for device in array.devices())


def _fetch(steps: int, examples: int, report: Any) -> Any:
    return steps, examples, jax.tree.map(np.array, report)


def _named(fn: Callable[..., Any], objective: Objective, *args: Any) -> Callable[..., Any]:
    """`fn` for `objective`, under the name of the user's loss, which errors should mention."""
    bound = functools.partial(fn, objective, *args)
    name = getattr(objective.loss_fn, "__name__", "loss_fn")
    vars(bound).update(__name__=name, __qualname__=name)
    return bound


def _train(
    objective: Objective, branch: bool, carry: Carry, ok: Any, groups: list[Any], steps: Any
) -> Any:
    step = functools.partial(objective.step, branch=branch)

    def window_at(i: Any) -> list[Any]:
        return jax.tree.map(lambda x: x[i], groups)

    capacity = len(jax.tree.leaves(groups)[0])

    def run() -> Any:
        if capacity == 1:
            new, metrics, still_ok = step(carry, window_at(0), ok)
            return new, still_ok, jax.tree.map(lambda x: x[None], metrics)
        # Traced once, outside the loop, because the loop must be given its metrics' names.
        once = Staged(step, (carry, window_at(0), ok))
        names = list(once.out_tree.unflatten(once.jaxpr.outvars)[1])

        def body(state: Any) -> Any:
            i, carry, ok, table = state
            carry, metrics, ok = once.evaluate(carry, window_at(i), ok)
            return i + 1, carry, ok, {name: table[name].at[i].set(metrics[name]) for name in names}

        start = jnp.int32(0), carry, ok, {name: jnp.zeros(capacity) for name in names}
        return jax.lax.while_loop(lambda state: (state[0] < steps) & state[2], body, start)[1:]

    new, still_ok, metrics = with_loop_convolutions(run)
    return new, still_ok, (new.step - carry.step, metrics)


def _evaluate(objective: Objective, carry: Carry, groups: list[Any], index: Any) -> Any:
    metrics = objective.evaluate(carry, jax.tree.map(lambda x: x[0], groups), index)
    return jax.tree.map(lambda x: x[None], metrics)
