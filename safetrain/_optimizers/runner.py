"""Run an un-jitted Optax call as compiled programs, while users' callables stay plain Python.

The call is traced with a stand-in for each of the user's callables. When the trace reaches a
stand-in, it stops, and becomes a program that computes that callable's arguments: a *question*. We
run the program, call the real callable on the concrete values, and trace the call again with the
*answer* as one more input. Each such trace is a *segment*. A call with no callables of the user's
has one segment; `adam(lambda n: ...)` runs two, on every step.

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
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.core import Tracer
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from safetrain._compile import policies
from safetrain._compile.cache import CACHE, ProgramHolder
from safetrain._compile.call import Miss
from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.eager import eagerly, run_eagerly
from safetrain._compile.function_state import FunctionState
from safetrain._compile.keys import Key, is_plain
from safetrain._compile.programs import Program
from safetrain._compile.report.recompiles import Recompiles
from safetrain._compile.table import Table
from safetrain._compile.tracing import TracedCall
from safetrain._compile.weak_trees import StaticObjects, WeakTrees
from safetrain._jax.jaxprs import CONTROL_FLOW
from safetrain._jax.traces import current_trace, trace_of
from safetrain._optimizers.parts import (
    CallLayout,
    Opaque,
    Parts,
    Pure,
    Splitter,
    StandIn,
    TreeLayout,
    structures_in,
)
from safetrain._types import Args, Function, PyTree

T = TypeVar("T")

# Each question costs a program that repeats the work before it.
_MAX_QUESTIONS = 16
# In one call. Compiling a program takes about 120 KiB for each array, where upstream takes 18.
_MAX_ARRAYS = 3000
# The errors that say that a call needs concrete values, or has an argument that we cannot split.
_NEEDS_PYTHON = (Opaque, jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_MAX_SEGMENTS = 256
_RECOMPILES = Recompiles(None, None)  # One for all segments, since a sweep goes through many.
_log = logging.getLogger("safetrain")


class Interception:
    """Runs a call operation by operation, step after step, as `run_eagerly` does.

    Interception makes each operation three times slower. Optax's own code takes the same path on
    every step, so it is left alone once a step has had no control flow or power to intercept.
    """

    _is_needed = True

    def run(self, plain_call: Callable[[], T], parts: Parts | None = None) -> T:
        """`plain_call()`. A user's callable may change its path, so pass `parts` if it has any."""
        if self._is_needed:
            with eagerly() as run:
                result = plain_call()
            self._is_needed = run.handled
            return result
        if parts is None or not parts.callables:
            return plain_call()
        return parts.call_with(
            [fn if isinstance(fn, Pure) else StandIn(run_eagerly, fn) for fn in parts.callables]
        )


class _Segment(Dispatcher):
    """The programs that take a call from its answers so far to its next question, or its result.

    Attributes:
        has_programs: False for a model whose static fields lead to large arrays. Its structure is
            not remembered at all, so that those arrays are freed as promptly as with Optax.
        asks_too_much: The call that starts with this segment has over `_MAX_QUESTIONS` questions.
        interception: Runs the call that starts with this segment, if it gets no program.
    """

    def __init__(self, has_programs: bool = True) -> None:
        super().__init__(FunctionState(policies.OPTAX, recompiles=_RECOMPILES))
        self.has_programs, self.asks_too_much = has_programs, False
        self.interception = Interception()


class _Question(NamedTuple):
    """The callable that a trace has reached. It `is_abstract` if given an inner trace's tracers."""

    callable_index: int
    is_abstract: bool


class _Asked(BaseException):
    """Stops a trace at a user's callable. It carries the `_Question`, and `(args, kwargs)`."""


class _Answer(NamedTuple):
    """What a user's callable returned, less the arrays, which become inputs of the next segment.

    Attributes:
        key: Equal for answers that lead to the same next segment. None if we cannot tell.
        traced: For an abstract question, the callable's trace, which computes the arrays.
    """

    key: Hashable
    layout: TreeLayout
    traced: TracedCall | None = None


class _Ending:
    """How one trace of a segment ended. It is a static output of that trace's program.

    Attributes:
        program: That program, or None until it has run.
        loops: How many loops and branches the program has. Upstream compiles each on every step.
    """

    program: weakref.ref[Program] | None = None
    loops = 0


@jax.tree_util.register_static
class _Failure(_Ending):
    """The call must run un-jitted, which will either work or raise the error that upstream does."""

    def __init__(self, error: Exception | None = None) -> None:
        self._fault = None
        if isinstance(error, _NEEDS_PYTHON):
            _log.debug("An Optax call runs operation by operation: %r", error)
        elif error is not None:
            self._fault = "".join(traceback.format_exception(error))

    def warn_once(self) -> None:
        """For a call that has worked un-jitted: an unexpected error was a fault of ours."""
        if self._fault is not None:
            _log.warning("safetrain failed to compile an Optax call that works:\n%s", self._fault)
            self._fault = None


@jax.tree_util.register_static
class _Output(_Ending):
    """How to assemble the call's result, or the arguments of `question`, when the program has run.

    Args:
        picks: For each leaf, its index in the list that `assemble` builds.
    """

    def __init__(
        self,
        question: _Question | None,
        structure: WeakTrees[PyTreeDef],
        picks: list[int],
        constants: list[object],
    ) -> None:
        self.question, self._structure, self._constants = question, structure, constants
        self._pick = operator.itemgetter(*picks, 0, 0)  # Two more, to get a tuple for any count.

    def assemble(self, inputs: Splitter, computed: list[jax.Array]) -> PyTree:
        # With the None, the list has an item 0 even if the call has no inputs and no outputs.
        values = [*inputs.arrays, *inputs.callables, *self._constants, None, *computed]
        return self._structure.get().unflatten(self._pick(values)[:-2])


def run(
    parts: Parts, plain_call: Callable[[], PyTree], owner: ProgramHolder | None
) -> tuple[PyTree, bool]:
    """Make the call that `parts` describes. Return its result, and whether it had to compile.

    Args:
        plain_call: Makes the same call on upstream's objects.
        owner: Keeps the programs that the call needs. Without an owner, only the cache does.
    """
    first = _segment(parts.layout, [], parts.callables)
    fits = len(parts.arrays) <= _MAX_ARRAYS and _share_devices(parts.arrays)
    if not (first.has_programs and fits) or _needs_numpy(parts):
        return after_reading(parts.arrays, first.interception.run(plain_call, parts)), False
    returned: list[tuple[Function, object]] = []
    inputs = Splitter()
    inputs.add(parts)
    result, compiled = _run_segments(first, parts, inputs, returned, owner)
    if not isinstance(result, _Failure):
        return result, compiled
    unjitted = run_eagerly(_resume, parts, returned) if returned else run_eagerly(plain_call)
    result.warn_once()
    return after_reading(inputs.arrays, unjitted), compiled


def _run_segments(
    first: _Segment,
    parts: Parts,
    inputs: Splitter,
    returned: list[tuple[Function, object]],
    owner: ProgramHolder | None,
) -> tuple[PyTree, bool]:
    """The call's result or a `_Failure`, and whether any segment had to compile.

    Args:
        inputs: The call's arrays and callables. Those of each answer are added.
        returned: Is filled with each of the user's callables that has run, and what it returned.
    """
    answers: list[_Answer] = []
    segment, compiled = first, False

    def note_compile() -> None:
        nonlocal compiled
        compiled = True

    while not first.asks_too_much and segment.has_programs:
        call = segment.bind(
            functools.partial(optax_call, parts, answers, inputs.callables), note_compile
        )
        # As one list: JAX builds and compares a tree structure for each argument.
        arrays = list(map(_copy_numpy, inputs.arrays)) if inputs.has_numpy else inputs.arrays
        ending, computed = call(arrays)
        if owner is None or owner.get(ending) is None:
            _claim(ending, segment, None if _is_one_off(answers) else owner)
        if isinstance(ending, _Failure):
            return ending, compiled
        tree = ending.assemble(inputs, computed)
        if ending.question is None:
            if ending.loops and not compiled:
                CACHE.saved["un-jitted Optax"] += ending.loops
            return tree, compiled
        if len(answers) == _MAX_QUESTIONS:
            first.asks_too_much = True
            break
        index, is_abstract = ending.question
        fn = inputs.callables[index]
        if not is_abstract:  # Outside the `try`, since an error here is the user's own.
            args, kwargs = tree
            value = run_eagerly(fn, *args, **kwargs)
            returned.append((fn, value))
        try:
            answer = _traced_answer(fn, tree, inputs) if is_abstract else _answer(value, inputs)
        except Exception as error:
            return _Failure(error), compiled
        if _needs_numpy(inputs):
            break
        answers.append(answer)
        segment = _segment(parts.layout, answers, inputs.callables)
    return _Failure(), compiled


def _claim(ending: _Ending, segment: _Segment, owner: ProgramHolder | None) -> None:
    """Give the program that has just run to `owner`."""
    if ending.program is None:
        program = next((each.program for each in reversed(segment.specializations())), None)
        ending.program = None if program is None else weakref.ref(program)
        eqns = [] if program is None else program.jaxpr.eqns
        ending.loops = sum(eqn.primitive in CONTROL_FLOW for eqn in eqns)
    elif (program := ending.program()) is not None:
        # A program that ran for an earlier optimizer is in repeated use: the cache keeps it longer.
        CACHE.keep(program, is_reused=True)
    if owner is not None and program is not None:
        owner.put(ending, program)


def _resume(parts: Parts, returned: list[tuple[Function, object]]) -> PyTree:
    """Make the call un-jitted, without repeating the calls that have `returned`."""

    def replay(fn: Function, /, *args: object, **kwargs: object) -> object:
        if returned and returned[0][0] is fn:
            return returned.pop(0)[1]
        return fn(*args, **kwargs)

    asked = {id(fn) for fn, _ in returned}
    callables = [StandIn(replay, fn) if id(fn) in asked else fn for fn in parts.callables]
    return parts.call_with(callables)


def optax_call(
    parts: Parts, answers: list[_Answer], callables: list[Function], arrays: list[jax.Array]
) -> tuple[_Ending, list[jax.Array]]:
    """Trace one segment. In `arrays` and `callables`, those of the answers follow the call's."""
    top, pending = current_trace(), collections.deque(answers)

    def ask(index: int, /, *args: object, **kwargs: object) -> object:
        leaves = jax.tree.leaves((args, kwargs))
        if pending:
            _, layout, traced = pending.popleft()
            if traced is None:
                return layout.join(later_arrays, later_callables)
            captured = [next(later_arrays) for _ in traced.captured]
            operands = [x for x in leaves if isinstance(x, jax.Array)]
            results = jax.core.eval_jaxpr(traced.jaxpr, (), *captured, *operands)
            return layout.join(iter(results), iter(()))
        is_abstract = any(isinstance(x, Tracer) and trace_of(x) is not top for x in leaves)
        if is_abstract and _is_one_off(answers):
            return callables[index](*args, **kwargs)
        raise _Asked(_Question(index, is_abstract), (args, kwargs))

    objects = StaticObjects(_structures(parts.layout, answers))
    stand_ins = [fn if isinstance(fn, Pure) else StandIn(ask, i) for i, fn in enumerate(callables)]
    later_arrays = iter(arrays[len(parts.arrays) :])
    later_callables = itertools.islice(stand_ins, len(parts.callables), None)
    try:
        try:
            call = parts.layout.join(iter(arrays), iter(stand_ins))
            question, tree = None, call()
            if _returns_the_gradients(tree, call.args):
                raise Opaque
        except _Asked as asked:
            question, tree = asked.args
        return _output(question, tree, [*arrays, *stand_ins], objects)
    except Exception as error:
        return _Failure(error), []
    finally:
        stand_ins.clear()  # They and `ask` refer to each other, and to the user's closures.


def _returns_the_gradients(result: PyTree, args: Args) -> bool:
    """Whether an update returns the very container that it was given, as a program could not."""
    is_pair = type(result) is tuple and len(result) == 2 and len(args) > 1
    return is_pair and result[0] is args[0] and not isinstance(args[0], jax.Array)


def _output(
    question: _Question | None, tree: PyTree, inputs: list[object], objects: StaticObjects
) -> tuple[_Output, list[jax.Array]]:
    """How to assemble `tree`, and those of its leaves that the program must compute."""
    leaves, structure = jax.tree.flatten(tree)
    if question is not None and question.is_abstract:
        leaves = [jax.typeof(x) if isinstance(x, jax.Array) else x for x in leaves]
    given = {id(x): index for index, x in enumerate(inputs)}
    picks, constants, computed = list[int](), list[object](), list[jax.Array]()
    for leaf in leaves:
        if id(leaf) in given:
            picks.append(given[id(leaf)])
        elif is_plain(leaf) or isinstance(leaf, jax.core.AbstractValue):
            picks.append(len(inputs) + len(constants))
            constants.append(leaf)
        elif isinstance(leaf, jax.Array):
            computed.append(leaf)
            picks.append(-len(computed))  # From the end, since more constants may follow.
        else:
            raise Opaque
    return _Output(question, WeakTrees(structure, objects), picks, constants), computed[::-1]


def _answer(value: object, inputs: Splitter) -> _Answer:
    # Integers within a tree are labels; a lone integer comes from a schedule.
    layout = inputs.settings(value, (int, float) if is_plain(value) else (float,))
    return _Answer(layout, layout)


def _traced_answer(fn: Function, arguments: PyTree, inputs: Splitter) -> _Answer:
    """The answer to an abstract question. `arguments` has a type in place of each array."""
    leaves, structure = jax.tree.flatten(arguments)
    holes = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.AbstractValue)]
    results: list[tuple[object, TreeLayout]] = []

    def call(*values: jax.Array) -> list[ArrayLike]:
        filled = dict(zip(holes, values, strict=True))
        args, kwargs = structure.unflatten([filled.get(i, x) for i, x in enumerate(leaves)])
        result, split = fn(*args, **kwargs), Splitter()
        results.append((result if is_plain(result) else None, split.settings(result)))
        if split.callables:
            raise Opaque
        return split.arrays

    traced = TracedCall.of(call, tuple(leaves[i] for i in holes))
    number, layout = results.pop()
    if number is not None:
        return _answer(number, inputs)
    traced = traced.with_floats_captured()
    inputs.arrays += traced.captured
    inputs.has_numpy |= any(isinstance(x, np.ndarray) for x in traced.captured)
    found = traced.fingerprint
    # Optax may differentiate the callable, and a key says nothing about a user's code.
    if found is None or found.has_user_code or found.inner_jaxprs_with_consts:
        return _Answer(None, layout, traced)
    return _Answer((found.key, len(traced.captured), layout), layout, traced)


def _is_one_off(answers: list[_Answer]) -> bool:
    """Whether an answer cannot be compared with the next step's, so that no segment is kept."""
    return any(answer.key is None for answer in answers)


class _WeakKey:
    """Equals `key`, without keeping alive the static fields of a model whose structure is in it."""

    def __init__(self, key: Key, objects: StaticObjects) -> None:
        self._hash, self._key = hash(key), WeakTrees(key, objects)
        itself = weakref.ref(self)
        self._key.on_death = lambda: _segments.discard(itself())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        try:
            return self is other or self._key.get() == other
        except Miss:
            return False


_segments = CACHE.also_clear(Table[_Segment](_MAX_SEGMENTS))


def _segment(layout: CallLayout, answers: list[_Answer], callables: list[Function]) -> _Segment:
    """The segment that follows `answers`, in calls with this layout."""
    if answers and _is_one_off(answers):
        return _Segment()
    pure = [fn for fn in callables if isinstance(fn, Pure)]
    key = Key(layout, *[answer.key for answer in answers], *map(id, pure))
    if (segment := _segments.get(key) or _segments.get(hash(key))) is not None:
        return segment
    trees = _structures(layout, answers)
    if not (objects := StaticObjects(trees)).account_for(trees):
        return _segments.put(hash(key), _Segment(has_programs=False), pure)
    return _segments.put(_WeakKey(key, objects) if objects.ids else key, _Segment(), pure)


def _structures(layout: CallLayout, answers: list[_Answer]) -> tuple[PyTreeDef, ...]:
    return tuple(structures_in((layout, *(each.layout for each in answers if not each.traced))))


def _share_devices(arrays: list[ArrayLike]) -> bool:
    """Whether one program can take all `arrays`. Optax also takes leaves on different devices."""
    if jax.device_count() == 1:
        return True
    concrete = (x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, Tracer))
    # A program would move an uncommitted array to the others, which is harmless for a step count.
    shardings = {x.sharding for x in concrete if x.committed or x.ndim}
    return len(set(map(_devices_in_order, shardings))) <= 1


def _devices_in_order(sharding: jax.sharding.Sharding) -> tuple[jax.Device, ...]:
    mesh = getattr(sharding, "mesh", None)
    return tuple(sharding.device_set if mesh is None else mesh.devices.flat)


def _needs_numpy(given: Parts | Splitter) -> bool:
    """Whether a program would narrow a NumPy array, with which Optax computes as it is."""
    return given.has_numpy and any(
        isinstance(x, np.ndarray) and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype
        for x in given.arrays
    )


def _copy_numpy(array: ArrayLike) -> ArrayLike:
    """A program reads a NumPy array after its call has returned, when the user may refill it."""
    return array.copy() if isinstance(array, np.ndarray) else array


def after_reading(inputs: PyTree, result: T) -> T:
    """`result`, once the operations that make it no longer read a NumPy array among `inputs`."""
    if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(inputs)):
        for leaf in jax.tree.leaves(result):
            if isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer):
                leaf.block_until_ready()
    return result
