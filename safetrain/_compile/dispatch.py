"""Send repeated calls of one function straight to their programs, without tracing again.

A `Miss` is caught here, and by the shortcuts of `nnx.jit`, which then come here.
"""

import contextlib
import gc
import logging
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax

from safetrain._compile import cache, lines, recompiles
from safetrain._compile.ahead_of_time import sharing_its_compile
from safetrain._compile.budget import USED_LATELY
from safetrain._compile.descriptions import Description
from safetrain._compile.known import Known, Traces
from safetrain._compile.recursion import room_to_nest
from safetrain._compile.signature import Args, Kwargs, Miss, Signature, signature_of
from safetrain._compile.specialization import Call, Policy, Specialization, any_deleted, miss
from safetrain._compile.staging import Staged, jit_once
from safetrain._compile.static_fields import StaticObjects
from safetrain._guard.guard import EscapeGuard, unguarded
from safetrain._jax.edits import as_unjitted
from safetrain._jax.jaxprs import has_unusable_donation
from safetrain._jax.settings import is_debugging_nans, jit_is_disabled
from safetrain._jax.traces import is_staging
from safetrain.errors import SafetrainError

T = TypeVar("T")

SIGNATURES = 8192
"""How many signatures a function remembers: as many as the largest of `jax.jit`'s caches."""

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

    def bind(self, fn: Call) -> Call: ...
    def trace(self, fn: Call, args: Args, kwargs: Kwargs) -> Any: ...
    def specializations(self) -> list[Specialization]: ...
    def clear(self) -> None: ...


class Dispatcher:
    """The specializations of one function with one set of static arguments.

    It does not refer to the function, which each call brings along.

    Args:
        guard: For a user's function: checks each trace for tracers that escape.
        lock: Held while a call is traced and compiled.
        traced: Shared by the dispatchers of one function.
        weak_statics: Its static arguments must die when the user drops them, so no trace is kept
            whose derivative rules might refer to them.
    """

    def __init__(
        self,
        policy: Policy,
        guard: EscapeGuard | None = None,
        *,
        lock: contextlib.AbstractContextManager[Any] | None = None,
        traced: Traces | None = None,
        weak_statics: bool = False,
        limit: int = SIGNATURES,
    ) -> None:
        self._policy, self._guard, self._weak_statics = policy, guard, weak_statics
        self._recompiles = policy.recompiles
        self._lock = lock or contextlib.nullcontext()
        self._traced = Traces() if traced is None else traced
        self._limit, self._known = limit, Known(limit)
        if policy.holder is None:
            cache.register_user(self)

    def clear(self) -> None:
        self._known = Known(self._limit)
        self._traced.clear()

    def specializations(self) -> list[Specialization]:
        """From the least recently chosen to the most."""
        return self._known.all()

    def bind(self, fn: Call) -> Call:
        """A function that calls `fn` through its programs."""

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                try:
                    first = self._known.first
                    result = first.call(*args, **kwargs) if kwargs else first.call(*args)
                    first.executable.rank = USED_LATELY
                    self._recompiles.plain_calls += 1
                    return result
                except Miss:
                    pass
                except _ARGUMENT_ERRORS:
                    known = self.look_up(args, kwargs)
                    if known is not None and not known.may_retry(jax.tree.leaves((args, kwargs))):
                        raise
                return self._call_slowly(fn, args, kwargs)
            except FloatingPointError:
                if self._guard is not None and is_debugging_nans():
                    _raise_at_the_users_line(fn, args, kwargs)
                raise
            except RuntimeError as error:
                known = self.look_up(args, kwargs)
                if known is not None and known.trips_transfer_guard(error):
                    known.use_jax(known.jitted or jit_once(fn, self._policy.options))
                    self._remember(known, None)
                    return known.call(*args, **kwargs)
                if known is not None and not known.uses_jax and any_deleted(known.captured):
                    raise CapturedArrayDeletedError(
                        f"{error} The function closes over an array that has been deleted, most "
                        "likely by a step that donates it. Pass the array as an argument."
                    ) from None
                raise

        return call

    def trace(self, fn: Call, args: Args, kwargs: Kwargs) -> jax.stages.Traced:
        """`jax.jit(fn).trace(*args, **kwargs)`, sharing its trace and compile with the calls."""
        with self._lock, unguarded(), room_to_nest():
            signature, leaves = self._signature(fn, args, kwargs)
            known = self._known.get(signature)
            holder = known and (known.retraced or known)
            if holder is not None and holder.jitted is not None:
                with contextlib.suppress(Miss):
                    return sharing_its_compile(holder, holder.jitted.trace(*args, **kwargs), leaves)

            def specialize(fn: Call) -> tuple[Specialization, jax.stages.Traced]:
                staged = Staged.of(fn, args, kwargs, self._policy.options)
                return Specialization(staged, signature, self._policy), staged.traced

            new, traced = self._guarded(fn, self._recompiles.describe(fn, args, kwargs), specialize)
            if known is None:
                self._remember(new, None)
            elif not new.captures_tracers:
                known.retraced = new
                new.choose(leaves)  # So that compiling it finds the program that has run.
            return sharing_its_compile(new, traced, leaves)

    def look_up(self, args: Args, kwargs: Kwargs) -> Specialization | None:
        """The specialization that a call with these arguments goes to, if there is one yet."""
        try:
            return self._known.get(signature_of(args, kwargs)[0])
        except _ARGUMENT_ERRORS:
            return None

    def _call_slowly(self, fn: Call, args: Args, kwargs: Kwargs) -> Any:
        if jit_is_disabled():
            return fn(*args, **kwargs)
        with self._lock, unguarded(), room_to_nest():
            chosen, call = self._choose_and_note(fn, args, kwargs)
            try:
                return call(*args, **kwargs)
            except Miss:
                failure = None  # A custom node that does not equal itself, or another thread.
            except _ARGUMENT_ERRORS as error:
                is_dead = isinstance(error, jax.errors.UnexpectedTracerError)
                if is_dead and chosen.captures_tracers and self._guard is not None:
                    self._guard.explain(fn, error, chosen.captured)
                if type(error) is ValueError and chosen.shares_callbacks:
                    raise CallbackError(*error.args).with_traceback(error.__traceback__) from None
                if not chosen.may_retry(jax.tree.leaves((args, kwargs))):
                    raise
                failure = repr(error)
            finally:
                recompiles.count.is_noted = False
            return self._call_as_jax(fn, args, kwargs, chosen, failure)

    def _choose_and_note(self, fn: Call, args: Args, kwargs: Kwargs) -> tuple[Specialization, Call]:
        """As `_choose`, with a note for the report of what it traced or is about to compile."""
        chosen, call, traced = self._choose(fn, args, kwargs)
        if chosen.must_compile:
            chosen.must_compile = False
            described = traced or self._recompiles.describe(fn, args, kwargs)
            self._recompiles.note_compile(described, chosen.compiled())
            recompiles.count.is_noted = True
        elif traced is None:
            self._recompiles.plain_calls += 1
        elif not is_staging():
            lines.note_trace(chosen.name, traced, self._recompiles, self._policy.like_jax)
        return chosen, call

    def _choose(
        self, fn: Call, args: Args, kwargs: Kwargs
    ) -> tuple[Specialization, Call, Description | None]:
        """The specialization for a call, what to call, and its description if it was traced now."""
        signature, leaves = self._signature(fn, args, kwargs)
        known, described = self._known.get(signature), None
        if known is None or (call := known.choose(leaves)) is None:
            if known and known.retraced and (call := known.retraced.choose(leaves)):
                return known.retraced, call, None
            self._free_dropped_models(signature)

            def specialize(fn: Call) -> tuple[Specialization, Call]:
                return self._specialize(signature, leaves, args, kwargs, fn)

            described = self._recompiles.describe(fn, args, kwargs)
            new, call = self._guarded(fn, described, specialize)
            if known is not None and known.program is not None:  # It only lacks the user's code.
                known.retraced = None if new.captures_tracers else new
                return new, call, described
            self._known.discard(known)
            known = new
        self._remember(known, leaves)
        return known, call, described

    def _call_as_jax(
        self, fn: Call, args: Args, kwargs: Kwargs, failed: Specialization, failure: str | None
    ) -> Any:
        """Either JAX raises its own error, with the user's names in it, or the fault was ours."""
        jitted = jit_once(fn, self._policy.options)
        result = jitted(*args, **kwargs)
        if failure is not None:
            message = "%s runs unshared, because safetrain's program failed where JAX's works: %s"
            _log.warning(message, getattr(jitted, "__name__", fn), failure)
            failed.use_jax(jitted)
            self._remember(failed, None)
        return result

    def _signature(self, fn: Call, args: Args, kwargs: Kwargs) -> tuple[Signature, list[Any]]:
        with contextlib.suppress(*_ARGUMENT_ERRORS):
            return signature_of(args, kwargs)
        jit_once(fn, self._policy.options).trace(*args, **kwargs)  # Names the argument.
        return signature_of(args, kwargs)

    def _guarded(self, fn: Call, call: Description, trace: Callable[[Call], T]) -> T:
        trace = self._recompiles.tracing(call, trace)
        return trace(fn) if self._guard is None else self._guard.run(fn, trace)

    def _specialize(
        self, signature: Signature, leaves: list[Any], args: Args, kwargs: Kwargs, fn: Call
    ) -> tuple[Specialization, Call]:
        objects, options = StaticObjects(signature.tree), self._policy.options
        hides = self._must_hide(objects)
        staged = Staged.of(fn, args, kwargs, options, hide_nodes=hides)
        if self._policy.like_unjitted:
            staged.jaxpr = as_unjitted(staged.jaxpr)
        new = Specialization(staged, signature, self._policy, objects)
        call = new.choose(leaves) or miss
        is_shared = new.program is not None and not new.must_compile
        if is_shared and self._policy.like_jax and has_unusable_donation(staged.traced):
            staged.traced.lower()  # This is when JAX warns, and the shared program is past it.
        # One trace is kept for each program, so that new models and numbers do not pile them up.
        # It is dropped before the guard looks, which is cheapest when nothing is left.
        program = new.program or new.part
        would_pin = hides or (new.lacks_user_code and self._weak_statics)
        is_traced = program in self._traced.programs
        is_needed = new.lacks_user_code and self._policy.retraces_like_jax  # For its derivative.
        if not self._policy.like_jax or would_pin or (is_traced and not is_needed):
            new.forget_trace()
        elif program is not None:
            self._traced.programs.add(program)
        return new, call

    def _must_hide(self, objects: StaticObjects) -> bool:
        """Whether to keep these from JAX, at the price of another trace if the call is lowered.

        JAX may keep those of a function's first call, if they are light.
        """
        if any(name.endswith("_shardings") for name in self._policy.options):
            return False  # Shardings are matched against the nodes themselves.
        if self._policy.hides_nodes or not objects.ids:
            return self._policy.hides_nodes
        if objects.is_heavy or not self._policy.like_jax:
            return True
        return any(each.trees.objects.ids != objects.ids for each in self._known.all())

    def _free_dropped_models(self, signature: Signature) -> None:
        """Device memory does not prompt the collector, so a sweep could fill it before that ran."""
        heavy = [each.trees.objects for each in self._known.all() if each.trees.objects.is_heavy]
        if heavy and gc.isenabled() and not heavy[-1].ids <= StaticObjects(signature.tree).ids:
            gc.collect()

    def _remember(self, chosen: Specialization, leaves: list[Any] | None) -> None:
        if not chosen.captures_tracers:
            self._known.add(chosen, leaves)
            self._traced.add(chosen)


def _raise_at_the_users_line(fn: Call, args: Args, kwargs: Kwargs) -> None:
    """Look for a NaN as `jax.jit` does: by running the user's Python, which no program holds."""
    if not any_deleted(jax.tree.leaves((args, kwargs))):
        try:
            fn(*args, **kwargs)
        except (FloatingPointError, ZeroDivisionError) as error:
            raise error from None


def run_traced(fn: Call, *args: Any) -> Any:
    """Trace `fn(*args)` anew, and run it by the cache's program or by one that goes afterwards."""
    signature, leaves = signature_of(args, {})
    once = Specialization(Staged.of(fn, args), signature, Policy())
    call = once.choose(leaves) or miss
    return call(*args) if once.call_on_leaves is None else once.call_on_leaves(*leaves)
