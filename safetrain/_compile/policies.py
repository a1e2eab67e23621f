"""The few ways in which the users of the core differ."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    """How a function's programs are made and kept. Use one of the presets below.

    Attributes:
        imitates_jit: Captured arrays behave as `jax.jit`'s constants do, JAX's own trace is kept
            for `lower`, and what cannot be shared runs as JAX's own function.
        retraces_like_jax: Reuse a trace whenever `jax.jit` would, even where that keeps a static
            argument alive, or misses a change made to one in place.
        hides_frames: Our frames are left out of tracebacks.
        owns_programs: The function keeps its programs alive, within the cache's budget.
        divides_exactly: Scalars are divided as un-jitted code divides them, and not as XLA does.
        saves: Upstream would compile each trace. The report counts the hits under this name.
        max_signatures: How many signatures a dispatcher remembers.
    """

    imitates_jit: bool = False
    retraces_like_jax: bool = False
    hides_frames: bool = False
    owns_programs: bool = True
    divides_exactly: bool = False
    saves: str | None = None
    max_signatures: int = 8192  # As many as the largest of `jax.jit`'s caches.


JIT = Policy(imitates_jit=True, saves="jit")
"""For `safetrain.jit` and `safetrain.nnx.jit`."""

INSTALLED_JIT = dataclasses.replace(JIT, retraces_like_jax=True, hides_frames=True)
"""For `jax.jit` and `nnx.jit` under `install()`, where a program must notice no difference."""

STEP = Policy()
"""For the functions that `fit`, `train_step`, `inference` and `Repeat` build. They make no copy
of the arrays that they capture."""

CONTROL_FLOW = Policy(saves="un-jitted control flow")
"""For an un-jitted loop or branch."""

OPTAX = Policy(owns_programs=False, divides_exactly=True, max_signatures=256)
"""For an un-jitted Optax call. Its traces outlive the optimizer, so that a rebuilt optimizer is not
traced again. Its programs are the optimizer's to keep."""
