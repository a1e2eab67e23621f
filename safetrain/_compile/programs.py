"""A compiled program, which any function that computes the same can call."""

import types
import weakref
from typing import Protocol

import jax
import numpy as np
from jax.extend.core import Jaxpr

from safetrain._compile.call import Miss, Signature, settings, signature_of
from safetrain._compile.convention import Convention
from safetrain._compile.numbers.lifting import Lifted
from safetrain._compile.numbers.sharing import AS_TRACED, Constants, Sharing
from safetrain._jax import originals
from safetrain._jax.jaxprs import AnyJaxpr, all_equations
from safetrain._types import Function, PyTree

USED_ONCE, USED_AGAIN, USED_LATELY = range(3)
"""The ranks of an executable. The budget frees the lowest first."""

# XLA does not tell what an executable takes on the host. These fit the growth of RSS on the CPU,
# for updates and gradients of 27 to 3,753 equations, to within a third.
_BYTES_AT_LEAST, _BYTES_AN_EQUATION = 3 << 18, 1 << 13


class Caller(Protocol):
    def release_executable(self) -> None:
        """Drop every function that keeps the executable alive."""


class Executable:
    """What the budget counts. Unless it is a `Program`, it stands for a function of JAX's own.

    Attributes:
        nbytes: An estimate of the memory that it takes.
        rank: Each repeated call sets this to `USED_LATELY`, which is cheap enough for every call.
        callers: The specializations that have run it.
    """

    def __init__(self, jaxpr: "AnyJaxpr | None" = None) -> None:
        equations = 0 if jaxpr is None else sum(1 for _ in all_equations(jaxpr))
        self.nbytes = _BYTES_AT_LEAST + _BYTES_AN_EQUATION * equations
        self.rank = USED_ONCE
        self.callers: weakref.WeakSet[Caller] = weakref.WeakSet()

    def free(self) -> None:
        for caller in list(self.callers):
            caller.release_executable()


class Program(Executable):
    """One jaxpr behind one `jax.jit`, which raises `Miss` for any signature but the jaxpr's.

    JAX's own dispatch does the checking: only a signature that is new to JAX reaches our `run`. A
    repeated call therefore costs us nothing. XLA compiles the program in its first call.

    Args:
        constants: Has the values of the captured arrays that `sharing` embeds.

    Attributes:
        jaxpr: With the literals of the trace that the program was made from. What runs is a
            rewritten copy, which takes some of them as arguments.
        pattern: For each of those literals, its `Slot` if it is an argument, or else its value.
            Empty if the program is not shared.
        last_match: Keeps alive the cache's weak entry that leads to this program.
        watchers: Weak references that have the cache drop the program once nothing can ask for it.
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
        self.last_match: Match | None = None
        self.watchers: list[weakref.ref[Jaxpr]] = []

    def free(self) -> None:
        """Free the executable. The next call compiles again, but need not trace the function."""
        self.jitted = self._jit()
        super().free()

    def _jit(self) -> jax.stages.Wrapped:
        expected, lifted, convention = self._expected, self._lifted, self._convention
        first = convention.num_captured

        # JAX fails on a keyword that has the name of a positional parameter, and users pass `args`.
        def run(*program_args: PyTree, **kwargs: PyTree) -> PyTree:
            signature, leaves = signature_of(program_args[first:], kwargs)
            if signature != expected:
                raise Miss
            return convention.out_tree.unflatten(lifted(*program_args[:first], *leaves))

        run.__name__ = run.__qualname__ = self.name
        return originals.jit(run, **convention.options)


class Match:
    """The decision that a program serves a trace with one set of numbers.

    Attributes:
        calls_left: If arguments make the program slower than literals would, how many more calls
            can be made before that has cost a noticeable part of the compile that it saved.
    """

    def __init__(self, program: Program, calls_left: int | None) -> None:
        self.program, self.calls_left = weakref.ref(program), calls_left

    @property
    def is_used_up(self) -> bool:
        return self.calls_left is not None and self.calls_left <= 0

    def counting(self, run: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Make one of the calls that are left, or raise `Miss`."""
        if self.calls_left is None or self.calls_left <= 0:
            raise Miss
        self.calls_left -= 1
        return run(*args, **kwargs)
