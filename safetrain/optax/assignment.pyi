# Written by `python -m tools.stubs`.
from typing import Any as _Any

from optax.assignment import (
    base_hungarian_algorithm as base_hungarian_algorithm,
    hungarian_algorithm as hungarian_algorithm,
)

def __getattr__(name: str) -> _Any: ...
