"""Whether the variants of a case computed the same thing."""

import math
from typing import Any

import numpy as np

# A GPU multiplies float32 in TF32, which keeps 10 bits, or not, by the kernel that XLA picks.
TF32_TOLERANCE = 2e-2
# Training carries a rounding error into single weights faster than into their mean.
_SINGLE_VALUES = 10


def summarise(result: Any) -> dict[str, Any]:
    """What a worker records: the mean magnitude of up to 32 leaves, and some values of up to 6."""
    import jax  # The parent imports this module, and never starts JAX.

    leaves = jax.tree_util.tree_leaves(result)
    flat = [np.asarray(leaf).ravel() for leaf in _spread(leaves, 32)]
    return {
        "check": [float(np.abs(leaf).mean(dtype=float)) for leaf in flat],
        "values": [[float(f"{x:.4g}") for x in _spread(leaf, 8)] for leaf in _spread(flat, 6)],
    }


def _spread(items: Any, count: int) -> list[Any]:
    return [items[round(i)] for i in np.linspace(0, len(items) - 1, min(len(items), count))]


def agree(a: dict[str, Any], b: dict[str, Any], tolerance: float) -> bool:
    """Whether two runs have the same result. The values show a sign or an order that is wrong."""
    if not 0 < len(a["check"]) == len(b["check"]):
        return False
    magnitudes = zip(a["check"], b["check"], strict=True)
    values = zip(a.get("values", ()), b.get("values", ()), strict=False)  # Format 1 has none.
    return all(math.isclose(x, y, rel_tol=tolerance, abs_tol=1e-6) for x, y in magnitudes) and all(
        len(x) == len(y) and math.dist(x, y) <= _SINGLE_VALUES * tolerance * math.hypot(*y) + 1e-5
        for x, y in values
    )
