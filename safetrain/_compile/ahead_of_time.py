"""Make `lower(...).compile()` and the call share one executable, whichever comes first."""

from collections.abc import Sequence

import jax
from jax.api_util import shaped_abstractify

from safetrain._compile.call import settings
from safetrain._compile.specialization import Specialization
from safetrain._jax import stages


def sharing_its_compile(
    specialization: Specialization, traced: jax.stages.Traced, leaves: Sequence[object]
) -> jax.stages.Traced:
    """`traced`, whose executable is the one that calls with these `leaves` use.

    If calls have run a shared program, that is borrowed. If not, JAX compiles its own function, and
    later calls go there.
    """
    types = list(map(_type_of, leaves))  # A `Traced` keeps no argument alive.

    def compile(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        if settings() != specialization.summary.settings:
            return lowered.compile()
        bound, program = specialization.bound, specialization.program
        if specialization.runnable.run_program and program and bound and not bound.callbacks:
            first = [*bound.first_arguments, *specialization.captured]
            args, kwargs = specialization.summary.convention.in_tree.unflatten(types)
            borrowed = program.jitted.lower(*first, *args, **kwargs).compile()
            return stages.BorrowedCompiled(lowered, borrowed, first)
        compiled = lowered.compile()
        if (function := specialization.jax_function) is not None and function.jitted is not None:
            specialization.use_jax(function)
        return compiled

    return stages.Traced(traced, compile)


def _type_of(leaf: object) -> jax.ShapeDtypeStruct | jax.core.AbstractValue:
    aval = shaped_abstractify(leaf)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
        weak = aval.weak_type
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding, weak_type=weak)
    return aval
