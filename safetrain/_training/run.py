"""The epochs of one fit."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from safetrain._support import progress_bar
from safetrain._training.batches import Arrays, Chunk, Loader
from safetrain._training.checkpoints import Checkpoints
from safetrain._training.engine import Engine
from safetrain._training.history import Means, Progress
from safetrain._training.model import Model
from safetrain._training.objective import all_finite
from safetrain._training.placement import Placement, to_host
from safetrain._training.result import FitResult
from safetrain.errors import CheckpointError, NonFiniteLossError

_all_finite = jax.jit(all_finite)


@dataclasses.dataclass
class Run:
    """`fit`'s checked arguments, and where it has got to."""

    engine: Engine
    model: Model
    placement: Placement
    initial: Any
    data: Arrays | Loader
    validation: Arrays | Loader | None
    epochs: int
    shuffle_seed: int | None
    patience: int | None
    min_delta: float
    callback: Callable[..., Any] | None
    checkpoints: Checkpoints | None
    checkpoint_every: int | None
    progress: Progress = dataclasses.field(default_factory=Progress)
    best: Any = None

    def resume(self) -> None:
        found = self.checkpoints and self.checkpoints.restore(self.engine.carry)
        if not found:
            return
        carry, self.best, progress = found
        self.progress = Progress(**{**progress, "current": Means(**progress["current"])})
        if self.progress.epoch + bool(self.progress.step_in_epoch) > self.epochs:
            raise CheckpointError(
                f"epochs is {self.epochs}, but the checkpoint is past that, in epoch "
                f"{self.progress.epoch}. It is unchanged. Raise epochs, or use a new directory."
            )
        self.engine.carry = self._replacing(self.engine.carry, carry)

    def _replacing(self, old: Any, new: Any) -> Any:
        """Host arrays `new` in the places of `old`, each of which is freed first."""

        def replace(old: jax.Array, new: Any) -> jax.Array:
            sharding = old.sharding if old.committed else None
            old.delete()
            return self.placement.put(new, sharding)

        return jax.tree.map(replace, old, new)

    def train(self, show_progress: bool | None) -> None:
        progress = self.progress
        total = self.data.steps and self.data.steps * self.epochs
        with progress_bar("training", total, show_progress) as advance:
            advance(progress.steps)
            for _ in self._epochs(advance):
                metrics = self._finish_epoch()
                advance(0, "  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
                if self.callback is not None:
                    # Copies, since the next step consumes the originals.
                    arrays = self.placement.copy_in(self.engine.carry[:2])
                    stop = self.callback(progress.epoch - 1, metrics, self._joined(arrays)[0])
                    del arrays
                    if isinstance(stop, bool | np.bool_ | jax.Array) and stop:
                        break
        self._check_parameters()

    def _epochs(self, advance: Callable[..., None]) -> Iterator[None]:
        """Train, and yield at the end of each epoch."""
        progress, every = self.progress, self.checkpoint_every
        watched = self.validation, self.callback, self.checkpoints
        if isinstance(self.data, Arrays) and all(part is None for part in watched):
            # Nothing looks at the state between epochs, so the device need not wait there.
            chunks = itertools.chain.from_iterable(map(self._chunks, range(self.epochs)))
            for report in self.engine.train(chunks):
                advance(self._record(report))
                if progress.step_in_epoch == self.data.steps:
                    yield
        while progress.epoch < self.epochs and not progress.out_of_patience(self.patience):
            remaining = self._chunks(progress.epoch, progress.step_in_epoch)
            while True:
                before = progress.step_in_epoch
                stretch = remaining if every is None else _first(every - before % every, remaining)
                for report in self.engine.train(stretch):
                    advance(self._record(report))
                if every is None or progress.step_in_epoch == before:
                    break
                if (
                    progress.step_in_epoch % every == 0
                    and progress.step_in_epoch != self.data.steps
                ):
                    self._save()
            yield

    def _chunks(self, epoch: int, start: int = 0) -> Iterator[Chunk]:
        seed = None if self.shuffle_seed is None else (self.shuffle_seed, epoch)
        return self.data.chunks(start, seed, self.engine.most_steps, self.checkpoint_every)

    def _record(self, report: Any) -> int:
        steps = self.progress.current.add(*report)
        self.progress.steps += steps
        self.progress.step_in_epoch += steps
        if not self.engine.healthy:
            raise self._failure(self.progress.steps + 1, "The loss or its gradient is")
        return steps

    def _finish_epoch(self) -> dict[str, float]:
        metrics = self.progress.current.result()
        if self.validation is not None:
            chunks = self.validation.chunks(0, None, 1, None)
            metrics |= Means.of(self.engine.evaluate(chunks)).result("val_")
        self.progress.finish_epoch(metrics)
        if self.patience is not None and self.progress.note_if_best(self.min_delta):
            self.best = to_host(self.engine.carry[:2])
        self._save()
        return metrics

    def _save(self) -> None:
        if self.checkpoints is not None:
            self._check_parameters()
            self.checkpoints.save(self.engine.carry, self.best, dataclasses.asdict(self.progress))

    def _check_parameters(self) -> None:
        """An update can overflow, and no later loss may be left to show it."""
        if not _all_finite(self.engine.carry.trainable) and _all_finite(self.initial[0]):
            raise self._failure(self.progress.steps, "The updated parameters are")

    def _failure(self, step: int, what: str) -> NonFiniteLossError:
        carry, progress = self.engine.carry, self.progress
        if not _all_finite(carry.trainable):
            # The update before this step overflowed, and consumed the last finite parameters.
            saved = self.checkpoints and self.checkpoints.restore(carry)
            start = carry._replace(trainable=self.initial[0], rest=self.initial[1], opt_state=None)
            carry, steps = (saved[0], saved[2]["steps"]) if saved else (start, 0)
        else:
            steps = progress.steps
        params, model_state = self.model.join(*to_host(carry[:2]))
        opt_state = to_host(carry.opt_state)
        return NonFiniteLossError(
            f"{what} NaN or infinite at step {step} (counting from 1). This error's `last_good` "
            f"holds the state after {steps} steps, on the host. Check that step's data, lower "
            "the learning rate or clip the gradients.",
            step,
            FitResult(params, progress.history, model_state, steps, opt_state=opt_state),
        )

    def _joined(self, arrays: Any) -> tuple[Any, Any]:
        return self.model.join(*self.placement.on_given_mesh(arrays))

    def result(self, on_host: bool) -> FitResult:
        """The outcome. The engine keeps nothing afterwards."""
        arrays, progress = self.engine.carry[:2], self.progress
        if on_host:
            params, model_state = self.model.join(*(self.best or to_host(arrays)))
        else:
            arrays = arrays if self.best is None else self._replacing(arrays, self.best)
            self.engine.carry = self.engine.carry._replace(trainable=None, rest=None)
            params, model_state = self._joined(arrays)
        return FitResult(params, progress.history, model_state, progress.steps, progress.best_epoch)


def _first(steps: int, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """The chunks that make up the next `steps` steps."""
    for chunk in itertools.islice(chunks, steps):
        yield chunk
        steps -= chunk.steps
        if steps <= 0:
            return
