"""Save and restore a fit through Orbax, whose saves appear whole or not at all.

Format 1: `<directory>/<number>/arrays` maps leaf numbers to arrays, and `.../record` is JSON with
`format`, `types` (each leaf's path and type, in order), `settings` and `progress`.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from safetrain._support import difference, type_name
from safetrain._training.placement import to_host
from safetrain.errors import CheckpointError

FORMAT = 1
_KEPT = 2


class Checkpoints:
    """The checkpoints of one run.

    Args:
        settings: What must not change between the parts of a run, for it to equal an unbroken one.
    """

    def __init__(self, directory: str | os.PathLike[str], settings: dict[str, Any]) -> None:
        self._directory = directory if "://" in str(directory) else Path(directory).absolute()
        self._settings = settings
        self._number = 0

    @contextlib.contextmanager
    def _manager(self, read_only: bool) -> Iterator[Any]:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            read_only=read_only,
            create=not read_only,
            max_to_keep=None if read_only else _KEPT,
            save_interval_steps=0 if read_only else 1,
            cleanup_tmp_directories=not read_only,
            enable_async_checkpointing=False,
        )
        with ocp.CheckpointManager(self._directory, options=options) as manager:
            yield manager

    def save(self, carry: Any, best: Any, progress: dict[str, Any]) -> None:
        import orbax.checkpoint as ocp

        def storable(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or not leaf.ndim:
                return to_host(leaf, keys_as_data=True)
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return jax.random.key_data(leaf) if is_key else leaf

        leaves = enumerate(jax.tree.leaves((carry, best)))
        arrays = {str(i): storable(leaf) for i, leaf in leaves if leaf.size}
        record = {
            "format": FORMAT,
            "types": list(_types(carry).items()),
            "settings": self._settings,
            "progress": progress,
        }
        self._number += 1
        with self._manager(read_only=False) as manager:
            items = {"arrays": ocp.args.PyTreeSave(arrays), "record": ocp.args.JsonSave(record)}
            manager.save(self._number, args=ocp.args.Composite(**items), force=True)
        arrays.clear()  # Orbax's objects refer to each other, and to this.

    def restore(self, carry: Any) -> tuple[Any, Any, dict[str, Any]] | None:
        """The newest checkpoint's carry and best arrays, on the host, and its progress."""
        import orbax.checkpoint as ocp
        from etils import epath

        if not epath.Path(self._directory).exists():
            return None
        with self._manager(read_only=True) as manager:
            number = manager.latest_step()
            if number is None:
                return None

            def read(name: str, args: Any) -> Any:
                try:
                    return manager.restore(number, args=ocp.args.Composite(**{name: args}))[name]
                except Exception as error:
                    raise self._refusal(f"checkpoint {number} cannot be read ({error})") from error

            record = read("record", ocp.args.JsonRestore())
            self._check(record, carry)
            has_best = record["progress"]["best_epoch"] is not None
            like, structure = jax.tree.flatten((carry, carry[:2] if has_best else None))
            as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
            wanted = {str(i): as_numpy for i, leaf in enumerate(like) if leaf.size}
            arrays = read("arrays", ocp.args.PyTreeRestore(restore_args=wanted))
        self._number = number
        leaves = [_revive(arrays.get(str(i)), leaf) for i, leaf in enumerate(like)]
        return *structure.unflatten(leaves), record["progress"]

    def _check(self, record: Any, carry: Any) -> None:
        version = record.get("format") if isinstance(record, dict) else None
        if version != FORMAT:
            raise self._refusal(
                f"its format is {version}, and this safetrain reads format {FORMAT}"
            )
        if problem := difference(_types(carry), dict(record["types"])):
            raise self._refusal(f"it is of another model or optimizer, in which {problem}")
        if problem := difference(self._settings, record["settings"]):
            raise self._refusal(f"it is of a run in which {problem}")

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"Cannot resume from checkpoint_dir {self._directory}: {reason}. It is unchanged. "
            "Repeat the call that wrote it, or choose another directory."
        )


def _types(carry: Any) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(carry)
    return {jax.tree_util.keystr(p, simple=True, separator="/"): type_name(x) for p, x in leaves}


def _revive(stored: Any, like: Any) -> Any:
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(like))
    return np.zeros(like.shape, like.dtype) if stored is None else np.asarray(stored, like.dtype)
