"""Run an un-jitted Optax call as compiled programs, while users' callables stay plain Python.

The call is traced with a stand-in for each of the user's callables. When the trace reaches one, it
stops, and becomes a program that computes that callable's arguments: a *question*. We run the
program, call the real thing on the concrete values, and go on with the *answer* as one more input.
A call with no such callables is one program; `adam(lambda n: ...)` is two, on every step.

A callable that Optax itself calls on tracers, such as `value_fn` in a line search's loop, is traced
on every step, and its answer is its own jaxpr. Whatever fails to trace runs un-jitted instead.
"""

import collections
import functools
import itertools
import logging
import operator
import traceback
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import Tracer

from safetrain._compile import cache, recompiles
from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.eager import run_eagerly, run_eagerly_and_tell
from safetrain._compile.keys import Key, is_plain
from safetrain._compile.programs import Program
from safetrain._compile.signature import Miss
from safetrain._compile.specialization import Policy
from safetrain._compile.staging import Staged
from safetrain._compile.static_fields import StaticObjects, can_be_held_weakly
from safetrain._compile.table import Table
from safetrain._compile.weak_trees import WeakTrees
from safetrain._jax.jaxprs import CONTROL_FLOW
from safetrain._jax.traces import current_trace, trace_of
from safetrain._optimizers.parts import (
    Opaque,
    Parts,
    Pure,
    Splitter,
    StandIn,
    join,
    join_call,
    structures_in,
)

T = TypeVar("T")

# Each question costs a program that repeats the work before it.
_MAX_QUESTIONS = 16
# In one call. A program takes about 120 KiB of memory to compile for each, where upstream takes 18.
_MAX_ARRAYS = 3000
# What says that a call needs concrete values, or arguments that we do not take apart.
_NEEDS_PYTHON = (Opaque, jax.errors.JAXTypeError, jax.errors.JAXIndexError)
# Stages outlive optimizers, so that a rebuilt one is not traced again. Optimizers own the programs.
_POLICY = Policy(owns=False, like_unjitted=True)
_MAX_STAGES = _MAX_SIGNATURES = 256
_log = logging.getLogger("safetrain")


class _Stage(Dispatcher):
    """The programs that take a call from its answers so far to its next question, or its end.

    Attributes:
        has_programs: False for a model whose static fields lead to large arrays. Its structure is
            not remembered at all, so that those are freed as promptly as with Optax.
        leaks: For a call that gets no program, whether upstream compiles on every step, once known.
    """

    def __init__(self, has_programs: bool = True) -> None:
        super().__init__(_POLICY, limit=_MAX_SIGNATURES)
        self.has_programs, self.asks_too_much = has_programs, False
        self.leaks: bool | None = None


class _StageKey:
    """Equals a key, without keeping the static fields of the model whose structure is in that."""

    def __init__(self, key: Key, objects: StaticObjects) -> None:
        self._hash, self._key = hash(key), WeakTrees(key, objects)
        self._key.on_death = functools.partial(_discard_stage, weakref.ref(self))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        try:
            return self is other or self._key.get() == other
        except Miss:
            return False


def _discard_stage(key: Callable[[], _StageKey | None]) -> None:
    _stages.discard(key())


_stages: Table[_Stage] = Table(_MAX_STAGES)

Answer = tuple[Hashable, Any]
"""The layout of what a callable returned, and the jaxpr that computes it if it was traced."""


@jax.tree_util.register_static
class _Outcome:
    """How one trace ended: in a result, in a question for callable `asks`, or in failure.

    Attributes:
        fault: For a failure that is not an expected one, its traceback, until that is logged.
        abstract: The question's arguments are an inner trace's tracers, so only their types count.
        program: The one that runs this trace, once it has run.
        loops: How many loops and branches that has, each of which upstream compiles on every step.
    """

    def __init__(self, objects: StaticObjects) -> None:
        self._objects = objects  # The static fields of the call's arguments.
        self.failed = False
        self.fault: str | None = None
        self.asks: int | None = None
        self.abstract = False
        self.program: weakref.ref[Program] | None = None
        self.loops = 0

    def fail(self, error: Exception) -> None:
        self.failed = True
        if isinstance(error, _NEEDS_PYTHON):
            _log.debug("An Optax call runs operation by operation: %r", error)
        else:
            self.fault = "".join(traceback.format_exception(error))

    def record(self, tree: Any, inputs: list[Any], stand_ins: list[Any]) -> list[Any]:
        """Note where each leaf of `tree` comes from, and return those that must be computed."""
        leaves, structure = jax.tree.flatten(tree)
        self._structure = WeakTrees(structure, self._objects)
        given = {id(x): i for i, x in enumerate((*inputs, *stand_ins))}
        self._fixed: list[Any] = []
        computed, picks = [], []
        for leaf in leaves:
            if self.abstract and isinstance(leaf, jax.Array):
                picks.append(len(given) + len(self._fixed))
                self._fixed.append(jax.typeof(leaf))
            elif id(leaf) in given:
                picks.append(given[id(leaf)])
            elif is_plain(leaf):
                picks.append(len(given) + len(self._fixed))
                self._fixed.append(leaf)
            elif isinstance(leaf, jax.Array):
                computed.append(leaf)
                picks.append(-len(computed))
            else:
                raise Opaque
        self._pick = operator.itemgetter(*picks, 0, 0)  # Two more, to get a tuple for any count.
        return computed[::-1]

    def assemble(self, computed: list[Any], arrays: list[Any], callables: list[Any]) -> Any:
        return self._structure.get().unflatten(
            self._pick([*arrays, *callables, *self._fixed, None, *computed])[:-2]
        )


class _Question(BaseException):
    """Stops a trace at a user's callable."""


def optax_call(parts: Parts, answers: list[Answer], callables: list[Any], inputs: list[Any]) -> Any:
    """Trace the call up to its next question. The answers' arrays and callables follow its own."""
    top, pending = current_trace(), collections.deque(answers)

    def handle(stand_in: StandIn, args: Any, kwargs: Any) -> Any:
        if pending:
            return _recall(pending.popleft(), later_arrays, later_callables, (args, kwargs))
        tracers = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, Tracer)]
        outcome.abstract = any(trace_of(x) is not top for x in tracers)
        if outcome.abstract and _one_off(answers):
            return stand_in.original(*args, **kwargs)
        outcome.asks = stand_ins.index(stand_in)
        raise _Question((args, kwargs))

    outcome = _Outcome(StaticObjects(_structures(parts.layout, answers)))
    stand_ins = [fn if isinstance(fn, Pure) else StandIn(fn, handle) for fn in callables]
    later_arrays = iter(inputs[len(parts.arrays) :])
    later_callables = itertools.islice(stand_ins, len(parts.callables), None)
    try:
        try:
            call = join_call(parts.layout, iter(inputs), iter(stand_ins))
            tree, outcome.abstract = call(), False
            if _hands_back(tree, call.args):
                raise Opaque
        except _Question as question:
            (tree,) = question.args
        return outcome, outcome.record(tree, inputs, stand_ins)
    except Exception as error:
        # Un-jitted code will either manage, or raise the error that upstream would.
        outcome.fail(error)
        return outcome, []
    finally:
        stand_ins.clear()  # They and `handle` refer to each other, and to the user's closures.


def _hands_back(result: Any, args: tuple[Any, ...]) -> bool:
    """Whether an update returns the very container of gradients, as a program could not."""
    is_pair = type(result) is tuple and len(result) == 2 and len(args) > 1
    return is_pair and result[0] is args[0] and not isinstance(args[0], jax.Array)


def _one_off(answers: list[Answer]) -> bool:
    """Whether a traced answer cannot be compared with the next step's."""
    return any(layout is None for layout, _ in answers)


def _recall(answer: Answer, arrays: Any, callables: Any, arguments: Any) -> Any:
    layout, traced = answer
    if traced is None:
        return join(layout, arrays, callables)
    staged, result_layout = traced
    captured = [next(arrays) for _ in staged.captured]
    values = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
    results = jax.core.eval_jaxpr(staged.jaxpr, (), *captured, *values)
    return join(result_layout, iter(results), iter(()))


def _ask_abstractly(fn: Callable[..., Any], arguments: Any, inputs: Splitter) -> Answer:
    leaves, structure = jax.tree.flatten(arguments)
    holes = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.AbstractValue)]
    results: list[Any] = []

    def call(*values: Any) -> Any:
        filled = dict(zip(holes, values, strict=True))
        args, kwargs = structure.unflatten([filled.get(i, x) for i, x in enumerate(leaves)])
        result, split = fn(*args, **kwargs), Splitter()
        results.extend((result if is_plain(result) else None, split.settings(result)))
        if split.callables:
            raise Opaque
        return split.arrays

    staged = Staged.of(call, tuple(leaves[i] for i in holes))
    number, result_layout = results
    if number is not None:
        return _as_answer(number, inputs)
    staged.capture_floats()
    inputs.arrays += staged.captured
    inputs.has_numpy |= any(isinstance(x, np.ndarray) for x in staged.captured)
    found = staged.fingerprint
    # Optax may differentiate the callable, and a key says nothing about a user's code.
    if found is None or found.has_user_code or found.inner_jaxprs_with_consts:
        return None, (staged, result_layout)
    return (found.key, len(staged.captured), result_layout), (staged, result_layout)


def _as_answer(value: Any, inputs: Splitter) -> Answer:
    # Integers within a tree are labels; a lone one comes from a schedule.
    return inputs.settings(value, (int, float) if is_plain(value) else (float,)), None


def run(parts: Parts, eagerly: Callable[[], Any], owner: cache.Holder | None) -> Any:
    """Make the call that `parts` describes.

    Args:
        eagerly: Makes the same call on upstream's objects.
        owner: Keeps the programs that it needs. Without one, only the cache does.
    """
    first = stage = _stage(parts.layout, [], parts.callables)
    fits = len(parts.arrays) <= _MAX_ARRAYS and _have_one_home(parts.arrays)
    if not (first.has_programs and fits) or _needs_numpy(parts):
        return after_reading(parts.arrays, _run_without_a_program(first, parts, eagerly))
    inputs = Splitter()
    inputs.arrays, inputs.callables = parts.arrays[:], parts.callables[:]
    inputs.has_numpy = parts.has_numpy
    answers: list[Answer] = []
    answered: list[tuple[Any, Any]] = []  # Each callable that has run, and what it returned.
    outcome, made = None, recompiles.count.programs
    while not first.asks_too_much and stage.has_programs and not _needs_numpy(inputs):
        call = stage.bind(functools.partial(optax_call, parts, answers, inputs.callables))
        # As one list: JAX builds and compares a tree structure for each argument.
        arrays = list(map(_own, inputs.arrays)) if inputs.has_numpy else inputs.arrays
        outcome, computed = call(arrays)
        if owner is None or owner.get(outcome) is None:
            _claim(outcome, stage, None if _one_off(answers) else owner)
        if outcome.failed:
            break
        tree = outcome.assemble(computed, inputs.arrays, inputs.callables)
        if outcome.asks is None:
            if outcome.loops and recompiles.count.programs == made:
                recompiles.saved["un-jitted Optax"] += outcome.loops
            return tree
        if len(answers) == _MAX_QUESTIONS:
            first.asks_too_much = True
            break
        fn = inputs.callables[outcome.asks]
        if not outcome.abstract:
            answered.append((fn, run_eagerly(fn, *tree[0], **tree[1])))
        try:
            if outcome.abstract:
                answers.append(_ask_abstractly(fn, tree, inputs))
            else:
                answers.append(_as_answer(answered[-1][1], inputs))
        except Exception as error:
            outcome = _Outcome(StaticObjects())
            outcome.fail(error)
            break
        stage = _stage(parts.layout, answers, inputs.callables)

    result = run_eagerly(_resume, parts, answered) if answered else run_eagerly(eagerly)
    if outcome is not None and outcome.fault is not None:  # The call itself was sound, then.
        _log.warning("safetrain failed to compile an Optax call that works:\n%s", outcome.fault)
        outcome.fault = None
    return after_reading(inputs.arrays, result)


def _claim(outcome: _Outcome, stage: _Stage, owner: cache.Holder | None) -> None:
    """Give the program that has just run to `owner`. If it had one before, it has come back."""
    if outcome.program is None:
        program = next((each.program for each in reversed(stage.specializations())), None)
        outcome.program = None if program is None else weakref.ref(program)
        eqns = [] if program is None else program.jaxpr.eqns
        outcome.loops = sum(eqn.primitive in CONTROL_FLOW for eqn in eqns)
    elif (program := outcome.program()) is not None:
        cache.keep(program, came_back=True)
    if owner is not None and program is not None:
        owner.hold(outcome, program)


def _have_one_home(arrays: list[Any]) -> bool:
    """Whether one program can take them all. Optax also takes leaves on different devices."""
    if jax.device_count() == 1:
        return True
    concrete = (x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, Tracer))
    # A program would move an uncommitted array to the others, which is harmless for a step count.
    shardings = {x.sharding for x in concrete if x.committed or x.ndim}
    return len(set(map(_devices_in_order, shardings))) <= 1


def _devices_in_order(sharding: jax.sharding.Sharding) -> tuple[Any, ...]:
    mesh = getattr(sharding, "mesh", None)
    return tuple(sharding.device_set if mesh is None else mesh.devices.flat)


def _needs_numpy(given: Parts | Splitter) -> bool:
    """Whether a program would narrow a NumPy array, with which Optax computes as it is."""
    return given.has_numpy and any(
        isinstance(x, np.ndarray) and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype
        for x in given.arrays
    )


def _run_without_a_program(stage: _Stage, parts: Parts, eagerly: Callable[[], Any]) -> Any:
    """Operation by operation, as upstream runs it.

    Interception makes each operation three times slower. Optax's own code takes the same path on
    every step, so once it has been seen not to need that, only the user's callables get it.
    """
    if stage.leaks is not False:
        result, stage.leaks = run_eagerly_and_tell(eagerly)
        return result
    if not parts.callables:
        return eagerly()

    def handle(stand_in: StandIn, args: Any, kwargs: Any) -> Any:
        return run_eagerly(stand_in.original, *args, **kwargs)

    callables = [fn if isinstance(fn, Pure) else StandIn(fn, handle) for fn in parts.callables]
    return join_call(parts.layout, iter(parts.arrays), iter(callables))()


def _own(array: Any) -> Any:
    """A program reads a NumPy array after its call has returned, when the user may refill it."""
    return array.copy() if isinstance(array, np.ndarray) else array


def after_reading(inputs: Any, result: T) -> T:
    """`result`, once the operations that make it no longer read a NumPy array among `inputs`."""
    if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(inputs)):
        for leaf in jax.tree.leaves(result):
            if isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer):
                leaf.block_until_ready()
    return result


def _stage(layout: Key, answers: list[Answer], callables: list[Any]) -> _Stage:
    if _one_off(answers):
        return _Stage()
    pure = [fn for fn in callables if isinstance(fn, Pure)]
    key = Key(layout, *[answer[0] for answer in answers], *map(id, pure))
    if (stage := _stages.get(key) or _stages.get(hash(key))) is not None:
        return stage
    trees = _structures(layout, answers)
    if not can_be_held_weakly(trees, objects := StaticObjects(trees)):
        return _stages.add(hash(key), _Stage(has_programs=False), pure)
    return _stages.add(_StageKey(key, objects) if objects.ids else key, _Stage(), pure)


def _structures(layout: Key, answers: list[Answer]) -> tuple[Any, ...]:
    return tuple(structures_in([layout, *(found for found, traced in answers if not traced)]))


def _resume(parts: Parts, answered: list[tuple[Any, Any]]) -> Any:
    """Make the call un-jitted, without calling anything a second time."""

    def handle(stand_in: StandIn, args: Any, kwargs: Any) -> Any:
        if answered and answered[0][0] is stand_in.original:
            return answered.pop(0)[1]
        return stand_in.original(*args, **kwargs)

    asked = {id(fn) for fn, _ in answered}
    callables = [StandIn(fn, handle) if id(fn) in asked else fn for fn in parts.callables]
    return join_call(parts.layout, iter(parts.arrays), iter(callables))()
