"""Send repeated calls of one function straight to their programs, and trace the others.

A `Miss` is caught here, and by the shortcuts of `nnx.jit`, which then come here.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Protocol

import jax

from safetrain._compile import policies
from safetrain._compile.ahead_of_time import sharing_its_compile
from safetrain._compile.cache import CACHE
from safetrain._compile.call import Call, Miss, any_deleted, signature_of
from safetrain._compile.function_state import FunctionState
from safetrain._compile.lookup import SpecializationCache
from safetrain._compile.programs import USED_LATELY
from safetrain._compile.recursion import room_to_nest
from safetrain._compile.report import lines
from safetrain._compile.report.descriptions import Description
from safetrain._compile.runnable import miss
from safetrain._compile.specialization import Prepared, Specialization
from safetrain._compile.summary import JaxFunction
from safetrain._compile.tracing import TracedCall, jit_once
from safetrain._compile.weak_trees import StaticObjects, may_be_garbage
from safetrain._guard.guard import unguarded
from safetrain._jax.edits import as_unjitted
from safetrain._jax.jaxprs import has_unusable_donation
from safetrain._jax.settings import is_debugging_nans, jit_is_disabled
from safetrain._jax.traces import is_staging
from safetrain._tracebacks import filtered
from safetrain._types import Args, Function, Kwargs, PyTree
from safetrain.errors import SafetrainError

# What JAX raises for bad arguments. From a shared program they would name the wrong ones.
_ARGUMENT_ERRORS = (TypeError, ValueError, OverflowError)

_log = logging.getLogger("safetrain")


class CapturedArrayDeletedError(SafetrainError, RuntimeError, ValueError):
    """JAX raises a `ValueError` or a `RuntimeError` for this, depending on what it has cached."""


class CallbackError(jax.errors.JaxRuntimeError, ValueError):
    """JAX raises the first of these when a callback fails in a program's first call, and the second
    in later calls. The first call of a new function may be a later one for the program it shares.
    """


class Dispatching(Protocol):
    """What a jitted function needs of its dispatcher."""

    def bind(self, fn: Function) -> Function: ...
    def trace(self, fn: Function, args: Args, kwargs: Kwargs) -> jax.stages.Traced: ...
    def specializations(self) -> list[Specialization]: ...
    def clear(self) -> None: ...


class Dispatcher:
    """The specializations of one function with one set of static arguments.

    It does not refer to the function, which each call brings along.

    Args:
        weak_statics: Its static arguments must die when the user drops them, so no trace is kept
            whose derivative rules might refer to them.

    Attributes:
        known: The specializations. Every call first tries `known.first.runnable`.
    """

    def __init__(self, state: FunctionState, weak_statics: bool = False) -> None:
        self._state, self._weak_statics = state, weak_statics
        self.known = SpecializationCache(state.policy.max_signatures)
        if state.holder is None:
            CACHE.also_clear(self)

    def clear(self) -> None:
        self.known = SpecializationCache(self._state.policy.max_signatures)
        self._state.clear()

    def specializations(self) -> list[Specialization]:
        """From the least recently chosen to the most."""
        return self.known.all()

    def bind(self, fn: Function, on_compile: Callable[[], object] | None = None) -> Function:
        """A function that calls `fn` through its programs, and `on_compile` if it must compile."""
        recompiles, hides_frames = self._state.recompiles, self._state.policy.hides_frames

        # A repeated call runs this one Python frame. A second would add a tenth to a small call.
        def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
            try:
                try:  # The fast path: JAX's own dispatch checks the arguments.
                    runnable = self.known.first.runnable
                    result = runnable.call(*args, **kwargs) if kwargs else runnable.call(*args)
                    runnable.executable.rank = USED_LATELY
                    recompiles.repeated_calls += 1
                    return result
                except Exception as error:
                    if not self.slow_path_helps(error, fn, args, kwargs):
                        raise
                return self._call_slowly(fn, args, kwargs, on_compile)
            except Exception as error:
                if hides_frames:
                    error.__traceback__ = filtered(error.__traceback__)
                raise

        return call

    def slow_path_helps(self, error: Exception, fn: Function, args: Args, kwargs: Kwargs) -> bool:
        """Whether a call that the fast path failed with `error` should take the slow path."""
        if isinstance(error, Miss):
            return True
        if isinstance(error, _ARGUMENT_ERRORS):
            failed = self.look_up(args, kwargs)
            if failed is None or failed.may_retry(jax.tree.leaves((args, kwargs))):
                return True
        return self._is_left_to_jax(error, fn, args, kwargs)

    def _is_left_to_jax(self, error: Exception, fn: Function, args: Args, kwargs: Kwargs) -> bool:
        """Whether JAX's own function now takes this failed call. It may raise a clearer error."""
        if isinstance(error, FloatingPointError) and self._state.guard and is_debugging_nans():
            _raise_at_the_users_line(fn, args, kwargs)
        if not isinstance(error, RuntimeError) or (failed := self.look_up(args, kwargs)) is None:
            return False
        if failed.trips_transfer_guard(error):
            own = failed.jax_function
            self._leave_to_jax(failed, (own and own.jitted) or jit_once(fn, self._state.options))
            return True
        if not failed.uses_jax and any_deleted(failed.captured):
            raise CapturedArrayDeletedError(
                f"{error} The function closes over an array that has been deleted, most "
                "likely by a step that donates it. Pass the array as an argument."
            ) from None
        return False

    def look_up(self, args: Args, kwargs: Kwargs) -> Specialization | None:
        """The specialization that a call with these arguments goes to, if there is one yet."""
        try:
            return self.known.get(signature_of(args, kwargs)[0])
        except _ARGUMENT_ERRORS:
            return None

    def _call_slowly(
        self,
        fn: Function,
        args: Args,
        kwargs: Kwargs,
        on_compile: Callable[[], object] | None = None,
    ) -> PyTree:
        """The slow path: find or make the call's specialization, and run it."""
        if jit_is_disabled():
            return fn(*args, **kwargs)
        try:
            with self._state.lock, unguarded(), room_to_nest():
                call = self._call(fn, args, kwargs)
                chosen, prepared, description = self._choose(call)
                self._tell_the_report(call, chosen, prepared.compiles, description)
                if prepared.compiles and on_compile is not None:
                    on_compile()
                return self._run(call, chosen, prepared)
        except (FloatingPointError, RuntimeError) as error:
            if not self._is_left_to_jax(error, fn, args, kwargs):
                raise
        return self._call_slowly(fn, args, kwargs)

    def _call(self, fn: Function, args: Args, kwargs: Kwargs) -> Call:
        with contextlib.suppress(*_ARGUMENT_ERRORS):
            return Call(fn, args, kwargs, *signature_of(args, kwargs))
        jit_once(fn, self._state.options).trace(*args, **kwargs)  # JAX's error names the argument.
        return Call(fn, args, kwargs, *signature_of(args, kwargs))

    def _choose(self, call: Call) -> tuple[Specialization, Prepared, Description | None]:
        """The specialization for `call`, ready to run, and its description if it was traced now."""
        old = self.known.get(call.signature)
        if old is not None:
            if prepared := old.prepare(call.leaves):
                self._remember(old, call)
                return old, prepared, None
            if old.retraced is not None and (prepared := old.retraced.prepare(call.leaves)):
                return old.retraced, prepared, None
        self._free_dropped_models(call)
        description = self._state.recompiles.describe(call.fn, call.args, call.kwargs)
        new, prepared = self._state.trace(call.fn, description, lambda f: self._specialize(f, call))
        if old is not None and old.program is not None:
            # `old` still serves untransformed calls. The new trace serves those under `grad`.
            old.retraced = None if new.captures_tracers else new
        else:
            if old is not None:
                self.known.discard(old)
            self._remember(new, call)
        return new, prepared, description

    def _specialize(self, fn: Function, call: Call) -> tuple[Specialization, Prepared]:
        """Trace `fn`, which is the function of `call` inside the guard's wrapper."""
        state, policy, objects = self._state, self._state.policy, StaticObjects(call.signature.tree)
        hides_nodes = self._must_hide(objects)
        traced = TracedCall.of(fn, call.args, call.kwargs, state.options, hide_nodes=hides_nodes)
        if policy.divides_exactly:
            traced = dataclasses.replace(traced, jaxpr=as_unjitted(traced.jaxpr))
        new = Specialization(traced, call.signature, policy, state.holder, objects)
        prepared = new.prepare(call.leaves) or Prepared(miss)
        is_hit = new.program is not None and not prepared.compiles
        if is_hit and policy.imitates_jit and has_unusable_donation(traced.jax_traced):
            traced.jax_traced.lower()  # This is when JAX warns, and the shared program is past it.
        # Keep JAX's function for one specialization of each program, so that new models and numbers
        # do not pile up. The others drop theirs here, so that the guard has no trace to search.
        program = new.program or new.inner_program
        keeps_users_objects = hides_nodes or (new.program_omits_user_code and self._weak_statics)
        is_for_derivatives = new.program_omits_user_code and policy.retraces_like_jax
        is_surplus = program in state.lowerable and not is_for_derivatives
        if not policy.imitates_jit or keeps_users_objects or is_surplus:
            new.forget_jax_function()
        elif program is not None:
            state.lowerable.add(program)
        return new, prepared

    def _run(self, call: Call, chosen: Specialization, prepared: Prepared) -> PyTree:
        """Make the call. If our program refuses it, JAX either runs it or raises its own error."""
        fault = None
        try:
            with lines.noted_already(prepared.compiles):
                return prepared.call(*call.args, **call.kwargs)
        except Miss:  # A custom node that does not equal itself, or another thread.
            pass
        except _ARGUMENT_ERRORS as error:
            is_dead_tracer = isinstance(error, jax.errors.UnexpectedTracerError)
            if is_dead_tracer and chosen.captures_tracers and self._state.guard is not None:
                self._state.guard.explain(call.fn, error, chosen.captured)
            if type(error) is ValueError and chosen.bound and chosen.bound.callbacks:
                raise CallbackError(*error.args).with_traceback(error.__traceback__) from None
            if not chosen.may_retry(call.leaves):
                raise
            fault = repr(error)
        jitted = jit_once(call.fn, self._state.options)
        result = jitted(*call.args, **call.kwargs)
        if fault is not None:
            message = "%s runs unshared, because safetrain's program failed where JAX's works: %s"
            _log.warning(message, getattr(jitted, "__name__", call.fn), fault)
            self._leave_to_jax(chosen, jitted)
        return result

    def _tell_the_report(
        self, call: Call, chosen: Specialization, compiles: bool, description: Description | None
    ) -> None:
        recompiles, name = self._state.recompiles, chosen.summary.name
        if compiles:
            description = description or recompiles.describe(call.fn, call.args, call.kwargs)
            compiled = chosen.program or chosen.unmatched
            pattern = chosen.program.pattern if chosen.program else ()
            recompiles.note_compile(description, name, compiled and compiled.jaxpr, pattern)
        elif description is None:
            recompiles.repeated_calls += 1
        elif not is_staging():
            lines.note_trace(name, description, recompiles, self._state.policy.imitates_jit)

    def trace(self, fn: Function, args: Args, kwargs: Kwargs) -> jax.stages.Traced:
        """`jax.jit(fn).trace(*args, **kwargs)`, sharing its trace and compile with the calls."""
        state = self._state
        with state.lock, unguarded(), room_to_nest():
            call = self._call(fn, args, kwargs)
            old = self.known.get(call.signature)
            latest = old and (old.retraced or old)
            if latest and latest.jax_function and (jitted := latest.jax_function.jitted):
                with contextlib.suppress(Miss):
                    return sharing_its_compile(latest, jitted.trace(*args, **kwargs), call.leaves)

            def specialize(fn: Function) -> tuple[Specialization, jax.stages.Traced]:
                traced = TracedCall.of(fn, args, kwargs, state.options)
                return Specialization(traced, call.signature, state.policy), traced.jax_traced

            new, traced = state.trace(fn, state.recompiles.describe(fn, args, kwargs), specialize)
            if old is None:
                self._remember(new)
            elif not new.captures_tracers:
                old.retraced = new
                new.prepare(call.leaves)  # So that compiling it finds the program that has run.
            return sharing_its_compile(new, traced, call.leaves)

    def _must_hide(self, objects: StaticObjects) -> bool:
        """Whether to keep the arguments' static fields from JAX, whose caches would hold them.

        The price is another trace if the call is lowered. So JAX may keep the static fields of a
        function's first call, if they are light.
        """
        state = self._state
        if any(name.endswith("_shardings") for name in state.options):
            return False  # Shardings are matched against the nodes themselves.
        if state.hides_nodes or not objects.ids:
            return state.hides_nodes
        if objects.is_heavy or not state.policy.imitates_jit:
            return True
        return any(x.summary.trees.objects.ids != objects.ids for x in self.specializations())

    def _free_dropped_models(self, call: Call) -> None:
        """The user may have dropped each heavy model that this call does not bring."""
        earlier = (each.summary.trees.objects for each in self.specializations())
        if heavy := [objects for objects in earlier if objects.uncounted_bytes]:
            present = StaticObjects(call.signature.tree).ids
            may_be_garbage(objects for objects in heavy if not objects.ids <= present)

    def _leave_to_jax(self, failed: Specialization, jitted: jax.stages.Wrapped) -> None:
        failed.use_jax(JaxFunction(jitted, jitted))
        self._remember(failed)

    def _remember(self, chosen: Specialization, call: Call | None = None) -> None:
        if not chosen.captures_tracers:
            self.known.add(chosen, None if call is None else call.leaves)
            self._state.note_use(chosen)


def _raise_at_the_users_line(fn: Function, args: Args, kwargs: Kwargs) -> None:
    """Look for a NaN as `jax.jit` does: by running the user's Python, which no program holds."""
    if not any_deleted(jax.tree.leaves((args, kwargs))):
        try:
            fn(*args, **kwargs)
        except (FloatingPointError, ZeroDivisionError) as error:
            raise error from None


def run_traced(fn: Function, *args: PyTree) -> PyTree:
    """Trace `fn(*args)` anew, and run it by the cache's program or by one that goes afterwards."""
    signature, leaves = signature_of(args, {})
    once = Specialization(TracedCall.of(fn, args), signature, policies.STEP)
    prepared = once.prepare(leaves) or Prepared(miss)
    on_leaves = once.runnable.call_on_leaves
    return prepared.call(*args) if on_leaves is None else on_leaves(*leaves)
