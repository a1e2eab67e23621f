"""What takes the place of NNX's functions.

Its classes stay Flax's, so that types, `GraphDef`s and pickles are the same with safetrain and
without. `RNN` compiles once through JAX's primitives. Of the functions, our `jit` shares
programs, and the others free the arrays that Flax leaves in reference cycles.
"""

import functools

from flax import nnx

from safetrain._install.jitted import AsUpstream
from safetrain._install.replacement import Replacement, replace
from safetrain._jax.checks import verify
from safetrain._nnx.jit import NnxJitted, jit_as
from safetrain._nnx.namespace import OURS
from safetrain._tracebacks import hiding_our_frames
from safetrain._types import Function


class SharedJitWrapped(AsUpstream, NnxJitted):
    """What `nnx.jit` returns."""

    __slots__ = ()

    def _bound(self, fun: Function) -> Function:
        return hiding_our_frames(self._dispatcher.bind(fun))


def replacements() -> list[Replacement]:
    verify()
    ours = {**OURS, "jit": functools.partial(jit_as, SharedJitWrapped)}
    names = [name for name, value in ours.items() if not isinstance(value, type)]
    return [replace(nnx, name, lambda _: ours[name]) for name in names]  # noqa: B023
