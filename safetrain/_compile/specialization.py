"""One function at one signature: from what was traced to what can run."""

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr

from safetrain._compile.cache import CACHE, ProgramHolder
from safetrain._compile.call import Signature, any_deleted
from safetrain._compile.callbacks import Callbacks
from safetrain._compile.captured import (
    CapturedArray,
    as_constants,
    readable_constants,
    without_copies,
    without_devices,
)
from safetrain._compile.matching import Request, find_inner_program, find_program
from safetrain._compile.numbers.literals import Values
from safetrain._compile.policies import Policy
from safetrain._compile.programs import USED_LATELY, Executable, Program
from safetrain._compile.runnable import NOT_READY, BoundProgram, Countdown, Runnable
from safetrain._compile.summary import JaxFunction, TraceSummary, Unmatched, call_as_tree
from safetrain._compile.tracing import TracedCall
from safetrain._compile.weak_trees import StaticObjects
from safetrain._jax.errors import is_refused_move_between_devices
from safetrain._jax.intercept import untransformed
from safetrain._jax.jaxprs import swap_consts
from safetrain._jax.traces import is_staging
from safetrain._types import Function


class Prepared(NamedTuple):
    """What to call with a call's arguments, and whether XLA will then compile."""

    call: Function
    compiles: bool = False


class Specialization:
    """One trace of a function, and the way to run it.

    `prepare` moves it from the first of these states to one of the other two:

    | State                      | `unmatched`     | `bound`     | `runnable`                 |
    | -------------------------- | --------------- | ----------- | -------------------------- |
    | Traced, and not yet run    | The trace       | None        | `NOT_READY`                |
    | Runs a program of ours     | None            | The program | Calls `bound`              |
    | Runs JAX's own (`use_jax`) | As it was       | As it was   | Calls `jax_function`       |

    When the budget frees the executable, `runnable` is `NOT_READY` again, and the rest stays.

    Args:
        holder: Keeps the program alive, instead of the cache.

    Attributes:
        captured: The arrays that the function closed over, or our copies of them.
        program_omits_user_code: The trace has the user's derivative rules or callbacks. The shared
            program does not, so it serves only calls outside any transformation.
        jax_function: None after `forget_jax_function`, or after the budget has freed it.
        inner_program: For calls inside another function's trace. It has all its literals, so that
            the enclosing program does not depend on what ran before.
        retraced: A later trace, made when `jax_function` was gone and needed. It does not replace
            this one, since the function may by then compute something else.
    """

    def __init__(
        self,
        traced: TracedCall,
        signature: Signature,
        policy: Policy,
        holder: ProgramHolder | None = None,
        objects: StaticObjects | None = None,
    ) -> None:
        self._policy, self._holder = policy, holder
        self.summary = TraceSummary.of(traced, signature, objects or StaticObjects())
        self.captured = traced.captured
        found = traced.fingerprint
        if (
            found is not None
            and found.has_user_code
            and not (policy.imitates_jit or untransformed())
        ):
            found = None  # There will be no `jax_function` to take transformed calls.
        self.program_omits_user_code = found is not None and found.has_user_code
        self.jax_function: JaxFunction | None = JaxFunction.of(traced, self.summary)
        self.unmatched: Unmatched | None = Unmatched(traced.jaxpr, found)
        self.bound: BoundProgram | None = None
        self.inner_program: Program | None = None
        self.runnable = NOT_READY
        self.retraced: Specialization | None = None

    @property
    def program(self) -> Program | None:
        """None before the first call that runs one, and after one that it does not own dies."""
        return None if self.bound is None else self.bound.get()

    @property
    def uses_jax(self) -> bool:
        """Whether calls go to JAX's own function, and not to a program of ours."""
        return self.runnable is not NOT_READY and self.runnable.run_program is None

    @property
    def captures_tracers(self) -> bool:
        """If so it is valid only inside the trace that made it, and must not be remembered."""
        return any(isinstance(x, jax.core.Tracer) for x in self.captured)

    def prepare(self, leaves: Sequence[object]) -> Prepared | None:
        """Get ready for a call with these leaves, made now. None if that takes a new trace."""
        if self.uses_jax:
            return Prepared(self.runnable.call)
        if self.program_omits_user_code and not untransformed():
            return None if self.jax_function is None else Prepared(self.jax_function.call)
        if self._policy.imitates_jit and self.unmatched and self.inner_program is None:
            # JAX may have read a captured array that is now deleted, when the call was lowered.
            cannot_share = self.unmatched.fingerprint is None or any_deleted(self.captured)
            if cannot_share and self.jax_function is not None:
                return self.use_jax(self.jax_function)
            if is_staging():  # The captured arrays become the enclosing function's.
                self._replace_captured(without_devices(self.captured))
        return self._prepare_inner_call() if is_staging() else self._prepare_top_level_call(leaves)

    def _prepare_top_level_call(self, leaves: Sequence[object]) -> Prepared | None:
        program, countdown = self.program, self.bound.countdown if self.bound else None
        if self.unmatched is not None:
            compiles = self._match(self.unmatched)
        elif program is None or self.bound is None:
            return None
        elif countdown is not None and countdown.match.is_used_up:
            request = countdown.request._replace(wants_literals=True)
            compiles = self._bind(
                self.bound.traced_jaxpr(program), request, (), self.bound.callbacks
            )
        else:
            compiles = CACHE.admit(program, is_reused=True)
        if self.runnable is NOT_READY and self.bound is not None:
            if self._policy.imitates_jit:
                self._replace_captured(as_constants(self.captured))
            else:
                self.captured = without_copies(self.captured, leaves, self.summary.donated)
            run = self.bound.function(self.captured, self.program_omits_user_code)
            call, on_leaves = self.summary.in_callers_trees(run)
            self.runnable = Runnable(call, self.bound.owned or NOT_READY.executable, on_leaves, run)
        return Prepared(self.runnable.call, compiles)

    def _match(self, unmatched: Unmatched) -> bool:
        """Trade the jaxpr for a program, and return whether that is yet to compile."""
        summary, found = self.summary, unmatched.current_fingerprint()
        if found is None:
            program = Program(unmatched.jaxpr, summary.convention, summary.name)
            self._use(program, BoundProgram(weakref.ref(program), self._if_owned(program)))
            compiles = CACHE.admit(program, is_reused=False)
            if not self._policy.owns_programs:
                CACHE.keep(program, is_reused=False)
        else:
            request = Request.of(found, summary.convention, summary.name)
            callbacks = Callbacks(found.callbacks()) if found.has_callbacks else None
            compiles = self._bind(unmatched.jaxpr, request, found.values, callbacks)
            if not compiles:
                CACHE.hits += 1
                if self._policy.saves is not None:
                    CACHE.saved[self._policy.saves] += 1
        self.unmatched = None
        return compiles

    def _bind(
        self,
        jaxpr: Jaxpr,
        request: Request,
        literals: Sequence[object],
        callbacks: Callbacks | None,
    ) -> bool:
        """Use the cache's program for `request`, and return whether that is yet to compile."""
        readable = readable_constants(self.captured) if self._policy.imitates_jit else {}
        program, match, compiles = find_program(jaxpr, request, readable, self._holder)
        values = Values(program.pattern, request.numbers, literals)
        tickets = [] if callbacks is None else [callbacks.ticket]
        bound = BoundProgram(
            weakref.ref(program),
            self._if_owned(program),
            values.literals,
            as_constants([*values.vectors, *tickets]),
            callbacks,
            None if match.calls_left is None else Countdown(match, request),
        )
        self._use(program, bound)
        return compiles

    def _if_owned(self, program: Program) -> Program | None:
        return program if self._policy.owns_programs else None

    def _use(self, program: Program, bound: BoundProgram) -> None:
        program.callers.add(self)
        self.bound, self.runnable = bound, NOT_READY

    def _prepare_inner_call(self) -> Prepared | None:
        program = self.inner_program = self.inner_program or self._find_inner_program()
        if program is None:
            return None
        run = functools.partial(program.jitted, *self.captured) if self.captured else program.jitted
        return Prepared(self.summary.in_callers_trees(run)[0])

    def _find_inner_program(self) -> Program | None:
        convention, name = self.summary.convention, self.summary.name
        if self.unmatched is not None:
            jaxpr, found = self.unmatched.jaxpr, self.unmatched.current_fingerprint()
            if found is None:
                return Program(jaxpr, convention, name)
            return find_inner_program(jaxpr, Request.of(found, convention, name))
        if (program := self.program) is None or self.bound is None or not self.bound.literals:
            return program
        return Program(self.bound.traced_jaxpr(program), convention, name)

    def use_jax(self, function: JaxFunction) -> Prepared:
        """Send all further calls to JAX's own function."""
        self.jax_function, self.runnable = function, Runnable(function.call)
        # Only what a program of ours could replace is counted, and so can be freed.
        if is_staging() or self.unmatched is None or any_deleted(self.captured):
            return Prepared(function.call)
        # A program would take the `Ref` as an argument, and under `grad` JAX then fails to donate.
        if any(self.summary.donated) and any(isinstance(x, jax.Ref) for x in self.captured):
            return Prepared(function.call)
        self._replace_captured(as_constants(self.captured))
        executable = Executable(self.unmatched.jaxpr)
        executable.callers.add(self)
        self.runnable = Runnable(function.call, executable)
        return Prepared(function.call, CACHE.admit(executable, is_reused=False))

    def release_executable(self) -> None:
        """The budget has freed its executable. The next call compiles this same trace again."""
        if self.uses_jax:
            if self.unmatched is None:  # What was freed is a program that it no longer calls.
                return
            self.jax_function = None  # JAX keeps an executable for as long as its own function.
        self.runnable = NOT_READY

    def forget_jax_function(self) -> None:
        """Keep the program alone, if there is one and calls go to it."""
        if (self.unmatched is None or self.inner_program is not None) and not self.uses_jax:
            self.jax_function = None

    def _replace_captured(self, copies: list[CapturedArray]) -> None:
        # In JAX's jaxpr too, so that the call can be lowered after the originals are donated.
        if self.jax_function is not None and self.jax_function.closed_jaxpr is not None:
            by_id = dict(zip(map(id, self.captured), copies, strict=True))
            swap_consts(self.jax_function.closed_jaxpr, by_id)
        self.captured = copies

    def leaves_to_leaves(self, leaves: Sequence[object]) -> list[jax.Array]:
        """The leaves of a call's result, for a caller that knows the structures at both ends."""
        runnable, summary = self.runnable, self.summary
        run, runnable.executable.rank = runnable.run_program, USED_LATELY
        if run is not None and summary.flattens:
            result = run(*leaves)
        else:
            result = call_as_tree(run or runnable.call, summary.trees.get()[0], *leaves)
        return result if run is not None and summary.unflattens else jax.tree.leaves(result)

    def may_retry(self, leaves: Sequence[object]) -> bool:
        """Whether a failed call ran a program of ours, and can be made again without harm."""
        is_harmless = not (self.summary.has_effects or any_deleted([*leaves, *self.captured]))
        return is_harmless and not self.uses_jax

    def trips_transfer_guard(self, error: RuntimeError) -> bool:
        """Whether the guard may have refused an array that we pass and `jax.jit` would embed."""
        bound = self.bound
        passes_numbers = bound is not None and bound.owned and bound.first_arguments
        passes_constants = passes_numbers or (self._policy.imitates_jit and self.captured)
        return (
            is_refused_move_between_devices(error) and bool(passes_constants) and not self.uses_jax
        )
