# Written by `python -m tools.stubs`.
from typing import Any as _Any

from optax.second_order import (
    fisher_diag as fisher_diag,
    hessian_diag as hessian_diag,
    hvp as hvp,
)

def __getattr__(name: str) -> _Any: ...
