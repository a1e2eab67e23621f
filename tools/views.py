"""Optax's tests import private modules, such as `optax._src.alias`, which we never rebind."""

import types
from collections.abc import Mapping
from typing import Any


def redirect(namespace: dict[str, Any], ours_by_id: Mapping[int, Any]) -> None:
    """Swap the modules in a test's globals for views in which every public function is ours."""
    namespace.update({name: _ours(value, ours_by_id) for name, value in namespace.items()})


class _View:
    def __init__(self, module: types.ModuleType, ours_by_id: Mapping[int, Any]) -> None:
        self._module, self._ours_by_id = module, ours_by_id

    def __getattr__(self, name: str) -> Any:
        return _ours(getattr(self._module, name), self._ours_by_id)

    def __dir__(self) -> list[str]:
        return dir(self._module)


def _ours(value: Any, ours_by_id: Mapping[int, Any]) -> Any:
    if isinstance(value, types.ModuleType):
        return _View(value, ours_by_id) if value.__name__.partition(".")[0] == "optax" else value
    return ours_by_id.get(id(value), value)
