"""One function at one signature: its trace, and the program that runs it."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from safetrain._compile import programs
from safetrain._compile.captured import as_constants, without_copies
from safetrain._compile.convention import Convention
from safetrain._compile.fingerprint import fingerprint
from safetrain._compile.programs import Program
from safetrain._compile.signature import Miss, Signature, is_builtin
from safetrain._compile.staging import Staged
from safetrain._jax.intercept import untransformed
from safetrain._jax.jaxprs import AnyJaxpr, donated_leaves, swap_consts
from safetrain._jax.traces import is_staging

Call = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Policy:
    """How a function's programs are made and kept.

    Attributes:
        options: For `jax.jit`.
        like_jax: Stand in for `jax.jit`. Captured arrays behave as its constants do, the trace is
            kept for `lower`, and what cannot be shared runs as JAX's own function.
        own_cache: Used in place of the common cache, so that the programs go with their owner.
        owns: Keep the programs for as long as the function lives, even if the cache evicts them.
    """

    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    like_jax: bool = False
    own_cache: programs.OwnCache | None = None
    owns: bool = True


def miss(*args: Any, **kwargs: Any) -> Any:
    raise Miss


def any_deleted(arrays: Sequence[Any]) -> bool:
    concrete = (
        x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    )
    return any(array.is_deleted() for array in concrete)


class Specialization:
    """A trace, and the way to run it.

    Attributes:
        jitted: JAX's own function for this trace, until `forget_trace`.
        retraced: After that, a later trace, for `lower` and for the user's rules. It does not take
            this one's place, since the function may by then compute something else.
        captured: The arrays that the function closed over, or our copies of them.
        is_shared: Its program is the cache's.
        uses_jax: Calls go to `jitted`, and not to a program of ours.
        call: Takes the caller's arguments, and raises `Miss` unless they have this signature.
        call_on_leaves: For arguments with custom nodes, `call` without its check of their tree.
        outlines: The shapes and dtypes that it has been called with, for `Dispatcher` to route by.
    """

    def __init__(self, staged: Staged, signature: Signature, policy: Policy) -> None:
        self.signature, self._policy = signature, policy
        self.jitted: jax.stages.Wrapped | None = staged.jitted
        self.retraced: Specialization | None = None
        self._trace: AnyJaxpr | None = staged.traced.jaxpr
        self.call: Call = miss
        self.call_on_leaves: Call | None = None
        self.outlines: set[Any] = set()
        self._staged: Staged | None = staged  # Until it has a program.
        self.captured, self._out_tree = staged.captured, staged.out_tree
        self._donated, self._has_effects = donated_leaves(staged.traced), bool(staged.jaxpr.effects)
        self._convention = Convention.of(staged, signature.tree, policy.options)
        self._get_program: Callable[[], Program | None] = lambda: None
        self.captures_tracers = any(isinstance(x, jax.core.Tracer) for x in staged.captured)

        found = staged.fingerprint
        if found is not None and found.has_user_rules and not (policy.like_jax or untransformed()):
            found = None
        self._fingerprint, self.is_shared = found, found is not None
        self.uses_jax = False
        if policy.like_jax and found is None:
            self.use_jax(staged.jitted)
        # A shared program has no user's rules, so it must not be transformed if the trace has.
        self.lacks_rules = found is not None and found.has_user_rules

    @property
    def program(self) -> Program | None:
        """None before the first call that needs one, and after the cache evicts a borrowed one."""
        return self._get_program()

    def choose(self, leaves: list[Any]) -> Call | None:
        """What to call here and now with these leaves' tree, or None if that takes a new trace."""
        if self.uses_jax or (self.lacks_rules and not untransformed()):
            return self.jitted
        if self._staged is not None and self._policy.like_jax and any_deleted(self.captured):
            return self.use_jax(self._staged.jitted)  # It may have read them when it was lowered.
        self._find_program()
        if self.program is None:
            return None
        if is_staging():  # The captured arrays become the enclosing function's.
            return self._wrap_program()[0]
        if self.call is miss:
            if self._policy.like_jax:
                self._fix_constants()
            else:
                self.captured = without_copies(self.captured, leaves, self._donated)
            self.call, self.call_on_leaves = self._wrap_program()
        return self.call

    def use_jax(self, jitted: jax.stages.Wrapped) -> Call:
        """Send all further calls to JAX's own function."""
        self.jitted = self.call = jitted
        self.uses_jax, self.call_on_leaves = True, None
        return jitted

    def forget_trace(self) -> None:
        """Keep the program alone, if calls need nothing else."""
        if self._staged is None and not self.uses_jax:
            self.jitted = self._trace = None

    def may_retry(self, leaves: list[Any]) -> bool:
        """Whether a failed call was ours to fail, and can be made again without harm."""
        return not (self.uses_jax or self._has_effects or any_deleted([*leaves, *self.captured]))

    def lower_program(self, leaves: list[Any]) -> tuple[jax.stages.Lowered, list[Any]] | None:
        """The program that calls have run, if there is one, and its captured arguments."""
        if self.call is miss or self.uses_jax or self.program is None:
            return None
        args, kwargs = self._convention.arguments(self.captured, leaves)
        return self.program.jitted.lower(*args, **kwargs), self.captured

    def _fix_constants(self) -> None:
        copies = as_constants(self.captured)
        if self._trace is not None:  # So that it can be lowered after the originals are donated.
            swap_consts(self._trace, dict(zip(map(id, self.captured), copies, strict=True)))
        self.captured = copies

    def _find_program(self) -> None:
        staged, found = self._staged, self._fingerprint
        if staged is None:
            return
        if found is not None and not found.is_current():  # `lower` may have traced it long ago.
            found = fingerprint(staged.jaxpr)
        name = staged.traced.fun_name
        if found is None:
            program = Program(staged.jaxpr, self._convention, name)
        else:
            cache = self._policy.own_cache or programs
            program = cache.shared(staged.jaxpr, found, self._convention, name)
        if self._policy.owns:
            self._get_program = lambda: program
        else:
            programs.keep(program)
            self._get_program = weakref.ref(program)
        self._staged = self._fingerprint = None

    def _wrap_program(self) -> tuple[Call, Call | None]:
        """`call` and `call_on_leaves`. Each layer costs time, so only those needed are added."""
        program = self.program
        call: Call
        if program is not None and self._policy.owns:
            call = program.jitted
        else:
            call = functools.partial(_call_borrowed, self._get_program)
        if self.captured:
            call = functools.partial(call, *self.captured)
        if self.lacks_rules:
            call = functools.partial(_call_untransformed, call)
        call = self._convention.returning(self._out_tree, call)
        if is_builtin(self.signature.tree):
            return call, None
        return functools.partial(_call_flattened, call, self.signature.tree), call


def _call_borrowed(get: Callable[[], Program | None], /, *args: Any, **kwargs: Any) -> Any:
    program = get()
    if program is None:
        raise Miss
    programs.keep(program)
    return program.jitted(*args, **kwargs)


def _call_untransformed(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if not untransformed():
        raise Miss
    return call(*args, **kwargs) if kwargs else call(*args)


def _call_flattened(call: Call, expected: Any, /, *args: Any, **kwargs: Any) -> Any:
    leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
    if tree != expected:
        raise Miss
    return call(*leaves)
