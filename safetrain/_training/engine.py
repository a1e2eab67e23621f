"""Run chunks on the devices, without waiting for one before sending the next."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from safetrain._compile.convolution import with_loop_convolutions
from safetrain._compile.jit import jit
from safetrain._compile.staging import Staged
from safetrain._training.batches import Chunk
from safetrain._training.objective import Carry, Objective
from safetrain._training.placement import Placement

# Above this, a step takes so much longer than a dispatch that grouping steps gains nothing.
_SMALL_MODEL_BYTES = 1 << 22


class Engine:
    """Owns a fit's arrays and programs.

    Attributes:
        carry: The current state. After a step that was not finite, the state before it.
        healthy: False once a step was not finite. Later steps, already sent, then do nothing.
    """

    def __init__(self, objective: Objective, placement: Placement, carry: Carry, ahead: int):
        self.carry, self.healthy = carry, True
        self.small = sum(x.nbytes for x in jax.tree.leaves(carry.trainable)) <= _SMALL_MODEL_BYTES
        self._placement, self._ahead = placement, ahead
        self._ok = placement.copy_in(np.True_)
        training: dict[str, Any] = {"donate_argnums": (0, 1)}
        evaluation = {}
        if placement.mesh is not None:
            whole = self._ok.sharding
            training["out_shardings"] = jax.tree.map(lambda x: x.sharding, carry), whole, whole
            evaluation["out_shardings"] = whole
        self._train = jit(_named(_train, objective), **training)
        self._evaluate = jit(_named(_evaluate, objective), **evaluation)

    def train(self, chunks: Iterable[Chunk]) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """For each chunk, its examples a step and the metrics of each step that succeeded."""

        def send(chunk: Chunk) -> Any:
            groups = self._placement.batches(chunk.groups)
            self.carry, self._ok, report = self._train(
                self.carry, self._ok, groups, np.int32(chunk.steps)
            )
            return report

        for steps, examples, (done, metrics) in self._pipeline(send, chunks):
            yield examples, {name: values[:done] for name, values in metrics.items()}
            if done < steps:
                self.healthy = False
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
        self._train.clear_cache()
        self._evaluate.clear_cache()


def _fetch(steps: int, examples: int, report: Any) -> Any:
    return steps, examples, jax.tree.map(np.array, report)


def _named(fn: Callable[..., Any], objective: Objective) -> Callable[..., Any]:
    """`fn` for `objective`, under the name of the user's loss, which errors should mention."""
    bound = functools.partial(fn, objective)
    name = getattr(objective.loss_fn, "__name__", "loss_fn")
    vars(bound).update(__name__=name, __qualname__=name)
    return bound


def _train(objective: Objective, carry: Carry, ok: Any, groups: list[Any], steps: Any) -> Any:
    def attempt(carry: Carry, ok: Any, window: list[Any]) -> tuple[Carry, Any, dict[str, Any]]:
        new, metrics, grads = objective.step(carry, window)
        ok &= jnp.isfinite(metrics["loss"])
        if not objective.guards_itself:
            ok &= all_finite(grads)
        return (
            jax.tree.map(lambda a, b: a if a is b else jnp.where(ok, a, b), new, carry),
            ok,
            metrics,
        )

    def window_at(i: Any) -> list[Any]:
        return jax.tree.map(lambda x: x[i], groups)

    capacity = len(jax.tree.leaves(groups)[0])

    def run() -> Any:
        if capacity == 1:
            new, still_ok, metrics = attempt(carry, ok, window_at(0))
            return new, still_ok, jax.tree.map(lambda x: x[None], metrics)
        # Traced once, outside the loop, because the loop must be given its metrics' names.
        once = Staged(attempt, carry, ok, window_at(0))
        names = list(once.out_tree.unflatten(once.jaxpr.outvars)[2])

        def body(state: Any) -> Any:
            i, carry, ok, table = state
            carry, ok, metrics = once.evaluate(carry, ok, window_at(i))
            return i + 1, carry, ok, {name: table[name].at[i].set(metrics[name]) for name in names}

        start = jnp.int32(0), carry, ok, {name: jnp.zeros(capacity) for name in names}
        return jax.lax.while_loop(lambda state: (state[0] < steps) & state[2], body, start)[1:]

    loops = capacity > 1 or any(jax.tree.leaves(group)[0].shape[1] > 1 for group in groups)
    new, still_ok, metrics = with_loop_convolutions(run) if loops or len(groups) > 1 else run()
    return new, still_ok, (new.step - carry.step, metrics)


def _evaluate(objective: Objective, carry: Carry, groups: list[Any], index: Any) -> Any:
    metrics = objective.evaluate(carry, jax.tree.map(lambda x: x[0], groups), index)
    return jax.tree.map(lambda x: x[None], metrics)


def all_finite(tree: Any) -> jax.Array:
    """Whether no float in `tree` is NaN or infinite. Zero times either is NaN."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return jnp.all(jnp.array([jnp.isfinite((x * 0).sum()) for x in floats], bool))
