"""Make `lower(...).compile()` and the call share one executable, whichever comes first."""

from typing import Any

import jax
from jax.api_util import shaped_abstractify

from safetrain._compile.signature import settings
from safetrain._compile.specialization import Specialization
from safetrain._jax import stages


def sharing_its_compile(
    specialization: Specialization, traced: jax.stages.Traced, leaves: list[Any]
) -> jax.stages.Traced:
    """`traced`, whose executable is the one that calls with these `leaves` use.

    If calls have run a shared program, that is borrowed. If not, JAX compiles its own function, and
    later calls go there.
    """
    descriptions = list(map(_describe, leaves))  # A `Traced` keeps no argument alive.

    def compile(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        if settings() != specialization.settings:
            return lowered.compile()
        if found := specialization.lower_program(descriptions):
            return stages.BorrowedCompiled(lowered, found[0].compile(), found[1])
        compiled = lowered.compile()
        if specialization.jitted is not None:
            specialization.use_jax()
        return compiled

    return stages.Traced(traced, compile)


def _describe(leaf: Any) -> Any:
    aval = shaped_abstractify(leaf)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
        weak = aval.weak_type
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding, weak_type=weak)
    return aval
