# Written by `python -m tools.stubs`.
from typing import Any as _Any

from optax.perturbations import (
    Gumbel as Gumbel,
    Normal as Normal,
    make_perturbed_fun as make_perturbed_fun,
)

def __getattr__(name: str) -> _Any: ...
