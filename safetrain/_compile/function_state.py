"""A function has a dispatcher for each set of static arguments, and they share this state."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from safetrain._compile.cache import CACHE, ProgramHolder
from safetrain._compile.policies import Policy
from safetrain._compile.programs import Program
from safetrain._compile.report.descriptions import Description
from safetrain._compile.report.recompiles import Recompiles
from safetrain._compile.runnable import NOT_READY
from safetrain._compile.specialization import Specialization
from safetrain._guard.guard import EscapeGuard
from safetrain._types import Function, Kwargs

T = TypeVar("T")

_SPARE_TRACES = 1024  # How many more traces a function keeps than the budget has programs.


class FunctionState:
    """How one function is compiled, and what it has traced. It does not refer to the function.

    Args:
        options: For `jax.jit`.
        guard: For a user's function: checks each trace for tracers that escape.
        recompiles: Is told of each call that is traced or compiled.
        holder: Keeps the programs alive instead of the cache, so that they go with their owner.
        lock: Held while a call is traced and compiled.
        hides_nodes: The arguments have large static fields, which JAX must never get to keep.

    Attributes:
        lowerable: The programs for which some specialization has kept JAX's own function.
    """

    def __init__(
        self,
        policy: Policy,
        options: Kwargs | None = None,
        *,
        guard: EscapeGuard | None = None,
        recompiles: Recompiles | None = None,
        holder: ProgramHolder | None = None,
        lock: contextlib.AbstractContextManager[object] | None = None,
        hides_nodes: bool = False,
    ) -> None:
        self.policy, self.options, self.hides_nodes = policy, options or {}, hides_nodes
        self.guard, self.holder, self.lock = guard, holder, lock or contextlib.nullcontext()
        self.recompiles = recompiles or Recompiles(None, None)
        self.lowerable = weakref.WeakSet[Program]()
        self._programs = weakref.WeakSet[Program]()  # Those of dropped traces too.
        self._oldest_first = weakref.WeakKeyDictionary[Specialization, None]()
        self._order_lock = threading.RLock()

    def trace(self, fn: Function, call: Description, trace: Callable[[Function], T]) -> T:
        """`trace(fn)`, under the guard, and explained if `jax_explain_cache_misses` is set."""
        trace = self.recompiles.tracing(call, trace)
        return trace(fn) if self.guard is None else self.guard.run(fn, trace)

    def note_use(self, used: Specialization) -> None:
        """Make `used` the latest, and drop the oldest idle specializations if there are too many.

        A trace outlives its program, since a new trace might read a global that has changed. Only
        the function's own later traces push it out, and those have read that global anyway.
        """
        with self._order_lock:
            self._programs.update(filter(None, (used.program, used.inner_program)))
            self._oldest_first.pop(used, None)
            excess = len(self._oldest_first) + 1 - CACHE.options["max_programs"] - _SPARE_TRACES
            if excess > 0:
                for old in [x for x in self._oldest_first if x.runnable is NOT_READY][:excess]:
                    del self._oldest_first[old]
                    if (discard := old.summary.trees.on_death) is not None:
                        discard()  # Takes `old` out of its dispatcher's `SpecializationCache`.
            self._oldest_first[used] = None

    def clear(self) -> None:
        """Forget the traces, and free their programs unless another living function uses those."""
        for program in list(self._programs):
            CACHE.stop_keeping(program)
        for table in (self._programs, self.lowerable, self._oldest_first):
            table.clear()
