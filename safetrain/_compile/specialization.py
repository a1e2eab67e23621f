"""One function at one signature: its trace, and the program that runs it."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from safetrain._compile import cache, matching, recompiles
from safetrain._compile.budget import USED_LATELY
from safetrain._compile.callbacks import Callbacks
from safetrain._compile.captured import (
    as_constants,
    readable_constants,
    without_copies,
    without_devices,
)
from safetrain._compile.convention import Convention
from safetrain._compile.fingerprint import Fingerprint, fingerprint
from safetrain._compile.lifting import with_literals
from safetrain._compile.matching import Match, Request
from safetrain._compile.numbers import CALLBACK, Values
from safetrain._compile.programs import Executable, Program
from safetrain._compile.recompiles import Compiled, Recompiles
from safetrain._compile.signature import Miss, Signature, is_builtin
from safetrain._compile.staging import Staged
from safetrain._compile.static_fields import StaticObjects
from safetrain._compile.weak_trees import WeakTrees
from safetrain._jax.intercept import untransformed
from safetrain._jax.jaxprs import AnyJaxpr, donated_leaves, swap_consts
from safetrain._jax.traces import is_staging

Call = Callable[..., Any]
Trees = WeakTrees[tuple[PyTreeDef, PyTreeDef]]


@dataclasses.dataclass(frozen=True)
class Policy:
    """How a function's programs are made and kept.

    Attributes:
        options: For `jax.jit`.
        like_jax: Stand in for `jax.jit`. Captured arrays behave as its constants do, the trace is
            kept for `lower`, and what cannot be shared runs as JAX's own function.
        holder: Keeps the programs in the cache's place, so that they go with their owner.
        owns: Keep the programs for as long as the function lives and the budget allows.
        like_unjitted: Stand in for un-jitted code, whose divisions of scalars are exact.
        hides_nodes: Its arguments have large static fields, which JAX must never get to keep.
        recompiles: Is told of each call that is traced or compiled.
        retraces_like_jax: Reuse a trace whenever upstream would, even where that keeps a static
            argument alive, or misses a change made to one in place.
        saves: Upstream compiles each of its traces. One that we do not is counted under this name.
    """

    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    like_jax: bool = False
    holder: cache.Holder | None = None
    owns: bool = True
    like_unjitted: bool = False
    hides_nodes: bool = False
    recompiles: Recompiles = dataclasses.field(default_factory=lambda: Recompiles(None, None))
    retraces_like_jax: bool = False
    saves: str | None = None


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
        jitted: JAX's own function for this trace, until `forget_trace`, if it saw the arguments.
        retraced: After that, a later trace, for `lower` and for the user's rules. It does not take
            this one's place, since the function may by then compute something else.
        captured: The arrays that the function closed over, or our copies of them.
        trees: The structures of its arguments and result. Nothing else of ours holds them.
        lacks_user_code: Its program has none of the trace's rules and callbacks, so it is for
            plain calls.
        must_compile: Its next call compiles, which its dispatcher is yet to note.
        uses_jax: Calls go to JAX's own function, and not to a program of ours.
        executable: What its calls run, if it owns that, and otherwise a blank one.
        part: The program for calls inside another's trace. It has all its literals, so that the
            enclosing program does not depend on what ran before.
        call: Takes the caller's arguments, and raises `Miss` unless they have this signature.
        call_on_leaves: For arguments with custom nodes, `call` without its check of their tree.
    """

    def __init__(
        self,
        staged: Staged,
        signature: Signature,
        policy: Policy,
        objects: StaticObjects | None = None,
    ) -> None:
        self._policy, self.name = policy, staged.traced.fun_name
        self.trees = WeakTrees((signature.tree, staged.out_tree), objects or StaticObjects())
        self._flattens, self._unflattens = (not is_builtin(tree) for tree in self.trees.get())
        self.signature_hash, self._types = hash(signature), signature.types
        self.settings = signature.settings
        self.jitted: jax.stages.Wrapped | None = staged.jitted
        self._jaxs_call: Call | None = staged.jitted
        if staged.stand_in is not None:
            on_leaves = functools.partial(_call_as_tree, staged.jitted, staged.stand_in)
            self.jitted, self._jaxs_call = None, self._in_callers_trees(on_leaves)[0]
        self.retraced: Specialization | None = None
        self._trace: AnyJaxpr | None = staged.traced.jaxpr
        self.call: Call = miss
        self.call_on_leaves: Call | None = None
        self._run: Call | None = None  # The program's own call.
        self.captured, self._donated = staged.captured, donated_leaves(staged.traced)
        self._convention = Convention.of(staged, signature.tree, policy.options)
        self.captures_tracers = any(isinstance(x, jax.core.Tracer) for x in staged.captured)
        self.part: Program | None = None
        self._get_program: Callable[[], Program | None] = lambda: None
        self.executable = Executable()
        self._slower: tuple[Match, Request] | None = None  # While its program is slower than JAX's.
        self._values = Values((), (), ())
        self._callbacks: Callbacks | None = None
        self._leading: list[Any] = []  # The program's arguments before the captured arrays.

        found = staged.fingerprint
        self._has_effects = bool(staged.jaxpr.effects) or bool(found and found.has_callbacks)
        if found is not None and found.has_user_code and not (policy.like_jax or untransformed()):
            found = None
        self._jaxpr: Jaxpr | None = staged.jaxpr  # These two, until it has a program to run.
        self._fingerprint = found
        self.lacks_user_code = found is not None and found.has_user_code
        self.uses_jax = self.must_compile = False
        if policy.like_jax and found is None:
            self.use_jax()

    @property
    def program(self) -> Program | None:
        """None before the first call that runs one, and after the cache evicts a borrowed one."""
        return self._get_program()

    def compiled(self) -> Compiled | None:
        """What its calls run, for an account of why that had to be compiled."""
        if (program := self.program) is not None:
            return Compiled(self.name, program.jaxpr, program.pattern)
        return None if self._jaxpr is None else Compiled(self.name, self._jaxpr)

    def has_tree(self, tree: PyTreeDef) -> bool:
        try:
            return self.trees.get()[0] == tree
        except Miss:
            return False

    def has_signature(self, signature: Signature) -> bool:
        is_alike = (self._types, self.settings) == (signature.types, signature.settings)
        return is_alike and self.has_tree(signature.tree)

    def choose(self, leaves: list[Any]) -> Call | None:
        """What to call here and now with these leaves' tree, or None if that takes a new trace."""
        if self.uses_jax or (self.lacks_user_code and not untransformed()):
            return self._jaxs_call
        is_first = self._jaxpr is not None and self.part is None
        if is_first and self._policy.like_jax and self._jaxs_call and any_deleted(self.captured):
            return self.use_jax()  # It may have read them when it was lowered.
        if is_staging():  # The captured arrays become the enclosing function's.
            if is_first and self._policy.like_jax:
                self._replace_captured(without_devices(self.captured))
            self.part = self.part or self._find_part()
            if self.part is None:
                return None
            return self._in_callers_trees(self._given_captured(self.part.jitted))[0]
        made, is_new = recompiles.count.programs, self._find_program()
        if (program := self.program) is None:
            return None
        cache.count(program, came_back=not is_new)
        self.must_compile |= recompiles.count.programs != made
        if self.call is miss:
            if self._policy.like_jax:
                self._replace_captured(as_constants(self.captured))
            else:
                self.captured = without_copies(self.captured, leaves, self._donated)
            self._run = self._call_of_program()
            self.call, self.call_on_leaves = self._in_callers_trees(self._run)
        return self.call

    def leaves_to_leaves(self, leaves: Sequence[Any]) -> list[Any]:
        """The leaves of `call`'s result, for a caller that knows the structures at both ends."""
        run, self.executable.rank = self._run, USED_LATELY
        self._policy.recompiles.plain_calls += 1
        if run is not None and self._flattens:
            result = run(*leaves)
        else:
            result = _call_as_tree(run or self.call, self.trees.get()[0], *leaves)
        return result if run is not None and self._unflattens else jax.tree.leaves(result)

    def use_jax(self, jitted: jax.stages.Wrapped | None = None) -> Call:
        """Send all further calls to JAX's own function: this trace's, or the one that is given."""
        if jitted is not None:
            self.jitted = self._jaxs_call = jitted
        assert self._jaxs_call is not None
        self.call, self.uses_jax = self._jaxs_call, True
        self.call_on_leaves = self._run = None
        # Only what a program of ours could replace is counted, and so can be freed.
        if not is_staging() and self._jaxpr is not None and not any_deleted(self.captured):
            self._replace_captured(as_constants(self.captured))
            self.executable = Executable(self._jaxpr)
            self.executable.callers.add(self)
            cache.count(self.executable, came_back=False)
            self.must_compile = True
        return self.call

    def let_go(self) -> None:
        """The budget has freed its executable. The next call compiles this same trace again."""
        if self.uses_jax and self._jaxpr is None:
            return
        if self.uses_jax:  # JAX keeps an executable for as long as its own function.
            self.jitted = self._jaxs_call = self._trace = None
        self.call, self.call_on_leaves, self._run, self.uses_jax = miss, None, None, False

    def forget_trace(self) -> None:
        """Keep the program alone, if calls need nothing else."""
        if (self._jaxpr is None or self.part is not None) and not self.uses_jax:
            self.jitted = self._jaxs_call = self._trace = None

    def may_retry(self, leaves: list[Any]) -> bool:
        """Whether a failed call was ours to fail, and can be made again without harm."""
        return not (self.uses_jax or self._has_effects or any_deleted([*leaves, *self.captured]))

    @property
    def shares_callbacks(self) -> bool:
        return self._callbacks is not None

    def trips_transfer_guard(self, error: RuntimeError) -> bool:
        """Whether what was refused may be the move of our arguments, which are JAX's constants."""
        policy = self._policy
        has_own = (policy.owns and self._leading) or (policy.like_jax and self.captured)
        is_refused = "Disallowed device-to-device transfer" in str(error)
        return is_refused and bool(has_own) and not self.uses_jax

    def lower_program(self, leaves: list[Any]) -> tuple[jax.stages.Lowered, list[Any]] | None:
        """The program that calls have run, if others can borrow it, and its first arguments."""
        if self.call is miss or self.uses_jax or self.program is None or self._callbacks:
            return None
        first = [*self._leading, *self.captured]
        args, kwargs = self._convention.arguments(first, leaves)
        return self.program.jitted.lower(*args, **kwargs), first

    def _replace_captured(self, copies: list[Any]) -> None:
        if self._trace is not None:  # So that it can be lowered after the originals are donated.
            swap_consts(self._trace, dict(zip(map(id, self.captured), copies, strict=True)))
        self.captured = copies

    def _current_fingerprint(self, jaxpr: Jaxpr) -> Fingerprint | None:
        found = self._fingerprint  # `lower` may have traced it long ago.
        return found if found is None or found.is_current() else fingerprint(jaxpr)

    def _find_part(self) -> Program | None:
        jaxpr, program = self._jaxpr, self.program
        if jaxpr is None:
            if program is None or not self._values.literals:
                return program
            jaxpr = self._own_jaxpr(program)
        elif (found := self._current_fingerprint(jaxpr)) is not None:
            return matching.to_stage(jaxpr, Request.of(found, self._convention, self.name))
        return Program(jaxpr, self._convention, self.name)

    def _own_jaxpr(self, program: Program) -> Jaxpr:
        return with_literals(program.jaxpr, program.pattern, self._values.literals)

    def _find_program(self) -> bool:
        """Find one if there is none, or if literals have become worth a compile. True if so."""
        jaxpr, policy, program = self._jaxpr, self._policy, self.program
        if jaxpr is None:
            if program is None or self._slower is None or not self._slower[0].is_used_up:
                return False
            self._match(self._own_jaxpr(program), self._slower[1]._replace(is_steady=True), ())
        elif (found := self._current_fingerprint(jaxpr)) is None:
            self._use(program := Program(jaxpr, self._convention, self.name))
            cache.count(program, came_back=False)
            if not policy.owns:
                cache.keep(program, came_back=False)
        else:
            if found.has_callbacks:
                places = [i for i, number in enumerate(found.numbers) if number == CALLBACK]
                self._callbacks = Callbacks({i: found.values[i] for i in places})
            made = recompiles.count.programs
            self._match(jaxpr, Request.of(found, self._convention, self.name), found.values)
            if recompiles.count.programs == made:
                cache.totals["hits"] += 1
                if policy.saves is not None:
                    recompiles.saved[policy.saves] += 1
        self._jaxpr = self._fingerprint = None
        return True

    def _match(self, jaxpr: Jaxpr, request: Request, values: Sequence[Any]) -> None:
        """Use the cache's program, and keep what this trace has where that takes arguments."""
        constants = readable_constants(self.captured) if self._policy.like_jax else {}
        program, match = matching.to_run(jaxpr, request, constants, self._policy.holder)
        self._values = Values(program.pattern, request.numbers, values)
        tickets = [] if self._callbacks is None else [self._callbacks.ticket]
        self._leading = as_constants([*self._values.vectors, *tickets])
        self._slower = None if match.calls_left is None else (match, request)
        self._use(program)

    def _use(self, program: Program) -> None:
        program.callers.add(self)
        self.call, self._get_program = miss, weakref.ref(program)
        if self._policy.owns:
            self.executable = program

    def _call_of_program(self) -> Call:
        """Each layer costs time, so only those needed are added."""
        program = self.program
        call: Call
        if program is not None and self._policy.owns:
            call = program.jitted
        else:
            call = functools.partial(_call_borrowed, self._get_program)
        call = self._given_captured(call, *self._leading)
        if self._slower is not None:
            call = functools.partial(self._slower[0].counting, call)
        if self._callbacks is not None:
            call = functools.partial(self._callbacks.during, call)
        if self.lacks_user_code:
            return functools.partial(_call_untransformed, call)
        return functools.partial(_call_unless_staging, call) if self._leading else call

    def _given_captured(self, call: Call, *leading: Any) -> Call:
        first = *leading, *self.captured
        return functools.partial(call, *first) if first else call

    def _in_callers_trees(self, call: Call) -> tuple[Call, Call | None]:
        """`call` and `call_on_leaves`, from a call of a program."""
        if self._unflattens:
            call = functools.partial(_call_unflattening, call, self.trees)
        if not self._flattens:
            return call, None
        return functools.partial(_call_flattened, call, self.trees), call


def _call_borrowed(get: Callable[[], Program | None], /, *args: Any, **kwargs: Any) -> Any:
    program = get()
    if program is None:
        raise Miss
    program.rank = USED_LATELY
    return program.jitted(*args, **kwargs)


def _call_untransformed(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if not untransformed():
        raise Miss
    return call(*args, **kwargs) if kwargs else call(*args)


def _call_unless_staging(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if is_staging():
        raise Miss
    return call(*args, **kwargs) if kwargs else call(*args)


def _call_as_tree(call: Call, tree: PyTreeDef, /, *leaves: Any) -> Any:
    args, kwargs = tree.unflatten(leaves)
    return call(*args, **kwargs)


def _call_unflattening(call: Call, trees: Trees, /, *args: Any, **kwargs: Any) -> Any:
    return trees.get()[1].unflatten(call(*args, **kwargs))


def _call_flattened(call: Call, trees: Trees, /, *args: Any, **kwargs: Any) -> Any:
    leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
    if tree != trees.get()[0]:
        raise Miss
    return call(*leaves)
