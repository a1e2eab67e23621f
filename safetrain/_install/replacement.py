"""A function of ours, in the place of one of upstream's."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from safetrain._install import state
from safetrain._tracebacks import hiding_our_frames
from safetrain._types import Function

if TYPE_CHECKING:
    from jax.extend.core import Primitive


class Replacement(NamedTuple):
    """`ours` for the attribute `name` of a module, or for the `impl` of one of JAX's primitives."""

    owner: "ModuleType | Primitive"
    name: str
    original: Function
    ours: Function

    def swap(self, old: Function, new: Function) -> None:
        """Put `new` in the place of `old`. Another library's patch of that name stays."""
        if getattr(self.owner, self.name, None) is not old:
            return
        if isinstance(self.owner, ModuleType):
            setattr(self.owner, self.name, new)
        else:
            self.owner.def_impl(new)


def replace(module: ModuleType, name: str, make: Callable[[Function], Function]) -> Replacement:
    """`make(original)`, with the original's signature and docstring, for as long as installed."""
    original = getattr(module, name)
    installed = make(original)

    def either(*args: object, **kwargs: object) -> object:
        return (installed if state.is_installed else original)(*args, **kwargs)

    ours = functools.update_wrapper(hiding_our_frames(either), original, updated=())
    # For `inspect.getfullargspec`, which does not follow `__wrapped__`.
    vars(ours)["__signature__"] = inspect.signature(original)
    # A pickle then names the public function, and so opens with safetrain or without.
    ours.__module__, ours.__name__, ours.__qualname__ = module.__name__, name, name
    return Replacement(module, name, original, ours)
