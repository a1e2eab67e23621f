"""A compiled program, which any function that computes the same can call."""

import types
import weakref
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend.core import Jaxpr

from safetrain._compile.budget import USED_ONCE
from safetrain._compile.convention import Convention
from safetrain._compile.lifting import Lifted
from safetrain._compile.sharing import AS_TRACED, Constants, Sharing
from safetrain._compile.signature import Miss, Signature, settings, signature_of
from safetrain._jax import originals
from safetrain._jax.jaxprs import AnyJaxpr, all_equations

# XLA does not tell what an executable takes on the host. These fit the growth of RSS on the CPU,
# for updates and gradients of 27 to 3,753 equations, to within a third.
_BYTES_AT_LEAST, _BYTES_AN_EQUATION = 3 << 18, 1 << 13


class Caller(Protocol):
    """Holds a way to call an executable."""

    def let_go(self) -> None:
        """Stop holding it, so that it is freed."""


class Executable:
    """What the budget counts. Unless it is a `Program`, it stands for a function of JAX's own.

    Attributes:
        nbytes: An estimate of the memory that it takes.
        rank: How the budget values it.
    """

    def __init__(self, jaxpr: "AnyJaxpr | None" = None) -> None:
        equations = 0 if jaxpr is None else sum(1 for _ in all_equations(jaxpr))
        self.nbytes = _BYTES_AT_LEAST + _BYTES_AN_EQUATION * equations
        self.rank = USED_ONCE
        self.callers: weakref.WeakSet[Caller] = weakref.WeakSet()

    def free(self) -> None:
        for caller in list(self.callers):
            caller.let_go()


class Program(Executable):
    """One jaxpr behind one `jax.jit`, which raises `Miss` for any signature but the jaxpr's.

    JAX's own dispatch does the checking: only a signature that is new to it reaches `run`. A
    repeated call therefore costs us nothing.

    Args:
        constants: Has the values of the captured arrays that `sharing` embeds.

    Attributes:
        jaxpr: With the literals of the trace that it was made from.
        pattern: Which of those it takes from arguments. Empty for a program that is not shared.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        convention: Convention,
        name: str,
        sharing: Sharing = AS_TRACED,
        constants: Constants = types.MappingProxyType({}),
    ) -> None:
        super().__init__(jaxpr)
        self.jaxpr, self.pattern, self.name = jaxpr, sharing.pattern, name
        avals = tuple(var.aval for var in jaxpr.invars[convention.num_captured :])
        self._expected = Signature(convention.in_tree, avals, settings())
        embedded = {i: np.array(constants[i]) for i, _ in sharing.embedded}
        lifted = self._lifted = Lifted(jaxpr, sharing, embedded)
        self._convention = convention.extended(lifted.num_arguments, lifted.has_callbacks)
        self.jitted = self._jit()
        self.last_match: object = None  # Keeps the entry of `cache.matches` that leads here.
        self.watchers: list[weakref.ref[Jaxpr]] = []

    def free(self) -> None:
        """Free the executable. The next call compiles again, but need not trace the function."""
        self.jitted = self._jit()
        super().free()

    def _jit(self) -> jax.stages.Wrapped:
        expected, lifted, convention = self._expected, self._lifted, self._convention
        first = convention.num_captured

        def run(*args: Any, **kwargs: Any) -> Any:
            signature, leaves = signature_of(args[first:], kwargs)
            if signature != expected:
                raise Miss
            return convention.out_tree.unflatten(lifted(*args[:first], *leaves))

        run.__name__ = run.__qualname__ = self.name
        return originals.jit(run, **convention.options)
