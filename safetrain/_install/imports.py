"""Call back when a module has been imported, so that nothing need be imported early."""

import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher(threading.local):
    """An entry for `sys.meta_path`.

    `on_import` imports safetrain's own modules. So when JAX is first imported by a module of
    safetrain's, the call of `on_import` waits until that module has run to its end.

    Args:
        on_import: Is given each of `names` once it is imported, perhaps more than once.
    """

    def __init__(self, names: Collection[str], on_import: Callable[[str], None]) -> None:
        self._names, self._on_import = names, on_import
        self._running: list[str] = []  # The modules that this thread is in the middle of.

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names and not name.startswith("safetrain."):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def catch_up(self) -> None:
        """Call `on_import` for each of `names` that is imported by now."""
        if not any(name.startswith("safetrain") for name in self._running):
            with self.running("safetrain"):
                for name in self._names:
                    if sys.modules.get(name) is not None and name not in self._running:
                        self._on_import(name)

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        self._running.append(name)
        try:
            yield
        finally:
            self._running.pop()


class _Loader:
    """Stands in for a loader until its module runs, which then sees the real one."""

    def __init__(self, loader: Any, watcher: ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._watcher.running(module.__name__):
            try:
                self._loader.exec_module(module)
            except Exception as error:
                if module.__name__ == "flax.nnx":
                    _explain(error)
                raise
        self._watcher.catch_up()


def _explain(error: Exception) -> None:
    """Say why NNX cannot be imported: in a note, since the program may catch the error by type."""
    from safetrain._jax.flax_imports import explanation

    if message := explanation(error):
        error.add_note(f"safetrain: {message}")
