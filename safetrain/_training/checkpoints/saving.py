"""The checkpoints of one call of `fit`."""

import copy
import os

from safetrain._training.checkpoints import format_1
from safetrain._training.checkpoints.directory import Directory
from safetrain._training.checkpoints.format_2 import Checkpoint
from safetrain._training.checkpoints.identity import Identity
from safetrain._training.device_state import DeviceState
from safetrain._training.history import Progress
from safetrain._training.model import Model, Numbered
from safetrain._training.outcome import HostArrays


class Checkpoints:
    """Writes them with the call's identity, and reads them under the names of its arrays.

    Args:
        initial: The caller's own arrays.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Model,
        initial: Numbered,
        state: DeviceState,
        identity: Identity,
    ) -> None:
        self.directory, self.identity = Directory(path, "checkpoint_dir"), identity
        self._model, self._initial, self._state = model, initial, state
        self._frozen = {model.names[i]: array for i, array in state.frozen.items()}

    def prepare(self) -> None:
        """Before the first step, make sure that saves will work."""
        self.directory.prepare(self._frozen, self.identity.frozen)

    def save(self, arrays: HostArrays, best: HostArrays | None, progress: Progress) -> None:
        """Takes `arrays`, and empties it once they are written."""
        if best is not None and not progress.is_at_best():
            arrays |= {("best", *name): array for name, array in best.items()}
        identity = self.identity
        digests = {name: digest.value for name, digest in identity.digests.items()}
        self.directory.save(
            Checkpoint(arrays, identity.frozen, copy.deepcopy(progress), identity.settings, digests)
        )

    def newest(self) -> Checkpoint | None:
        saved = self.directory.newest()
        if saved is not None and saved.format == 1:
            opt_state = [name for name in self._state.named() if name[0] == "opt_state"]
            format_1.rename(saved, self._model, self._initial, opt_state)
        return saved
