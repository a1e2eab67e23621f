# Written by `python -m tools.stubs`.
from typing import Any as _Any

from . import aggregating as aggregating

def __getattr__(name: str) -> _Any: ...
