"""A compiled program, which any function that computes the same can call."""

import weakref
from typing import Any

from jax.extend.core import Jaxpr

from safetrain._compile.convention import Convention
from safetrain._compile.lifting import Lifted
from safetrain._compile.numbers import Pattern
from safetrain._compile.signature import Miss, Signature, settings, signature_of
from safetrain._jax import originals
from safetrain._jax.jaxprs import all_equations

# XLA does not tell what an executable takes on the host. These fit the growth of RSS on the CPU,
# for updates and gradients of 27 to 3,753 equations, to within a third.
_BYTES_AT_LEAST, _BYTES_AN_EQUATION = 3 << 18, 1 << 13


class Program:
    """One jaxpr behind one `jax.jit`, which raises `Miss` for any signature but the jaxpr's.

    JAX's own dispatch does the checking: only a signature that is new to it reaches `run`. A
    repeated call therefore costs us nothing.

    Attributes:
        jaxpr: With the literals of the trace that it was made from.
        pattern: Which of those it takes from arguments. Empty for a program that is not shared.
        nbytes: An estimate of the memory that it takes.
    """

    def __init__(
        self, jaxpr: Jaxpr, convention: Convention, name: str, pattern: Pattern = ()
    ) -> None:
        types = tuple(var.aval for var in jaxpr.invars[convention.num_captured :])
        expected = Signature(convention.in_tree, types, settings())
        lifted = Lifted(jaxpr, pattern)
        convention = convention.extended(lifted.num_arguments, lifted.has_callbacks)
        first = convention.num_captured

        def run(*args: Any, **kwargs: Any) -> Any:
            signature, leaves = signature_of(args[first:], kwargs)
            if signature != expected:
                raise Miss
            return convention.out_tree.unflatten(lifted(*args[:first], *leaves))

        run.__name__ = run.__qualname__ = name
        self.jitted = originals.jit(run, **convention.options)
        self.jaxpr, self.pattern = jaxpr, pattern
        self.nbytes = _BYTES_AT_LEAST + _BYTES_AN_EQUATION * sum(1 for _ in all_equations(jaxpr))
        self.watchers: list[weakref.ref[Jaxpr]] = []
