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
import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax

from safetrain._compat import current_trace, trace_of
from safetrain._compile.dispatch import Slot, Table
from safetrain._compile.eager import run_eagerly
from safetrain._compile.keys import Key, is_plain
from safetrain._compile.programs import Miss
from safetrain._compile.staging import Staged
from safetrain._optimizers.parts import Opaque, Parts, Pure, Splitter, StandIn, join, join_call

# Each question costs a program that repeats the work before it.
_MAX_QUESTIONS = 16
_table = Table()

Answer = tuple[Hashable, Any]
"""The layout of what a callable returned, and the jaxpr that computes it if it was traced."""


@jax.tree_util.register_static
class _Outcome:
    """How one trace ended: in a result, in a question for callable `asks`, or in failure."""

    def __init__(self) -> None:
        self.failed = False
        self.asks: int | None = None
        self.abstract = False

    def record(self, tree: Any, inputs: tuple[Any, ...], stand_ins: list[Any]) -> list[Any]:
        """Note where each leaf of `tree` comes from, and return those that must be computed."""
        leaves, self._structure = jax.tree.flatten(tree)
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
        return self._structure.unflatten(
            self._pick([*arrays, *callables, *self._fixed, None, *computed])[:-2]
        )


class _Question(BaseException):
    """Stops a trace at a user's callable."""


def _trace(parts: Parts, answers: list[Answer], callables: list[Any], *inputs: Any) -> Any:
    """Trace the call up to its next question. The answers' arrays and callables follow its own."""
    top, pending = current_trace(), collections.deque(answers)

    def handle(stand_in: StandIn, args: Any, kwargs: Any) -> Any:
        if pending:
            return _recall(pending.popleft(), later_arrays, later_callables, (args, kwargs))
        tracers = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.core.Tracer)]
        outcome.abstract = any(trace_of(x) is not top for x in tracers)
        if outcome.abstract and _one_off(answers):
            return stand_in.original(*args, **kwargs)
        outcome.asks = stand_ins.index(stand_in)
        raise _Question((args, kwargs))

    outcome = _Outcome()
    stand_ins = [fn if isinstance(fn, Pure) else StandIn(fn, handle) for fn in callables]
    later_arrays = iter(inputs[len(parts.arrays) :])
    later_callables = itertools.islice(stand_ins, len(parts.callables), None)
    try:
        try:
            tree = join_call(parts.layout, iter(inputs), iter(stand_ins))()
            outcome.abstract = False
        except _Question as question:
            (tree,) = question.args
        return outcome, outcome.record(tree, inputs, stand_ins)
    except Exception:
        # Un-jitted code will either manage, or raise the error that upstream would.
        outcome.failed = True
        return outcome, []
    finally:
        stand_ins.clear()  # They and `handle` refer to each other, and to the user's closures.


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

    staged = Staged(call, *(leaves[i] for i in holes))
    number, result_layout = results
    if number is not None:
        return _as_answer(number, inputs)
    staged.capture_floats()
    inputs.arrays += staged.captured
    found = staged.fingerprint
    # Optax may differentiate the callable, and a key says nothing about derivative rules.
    comparable = found is not None and not found.has_rules and not found.captors
    key = (found.key, len(staged.captured), result_layout) if comparable else None
    return key, (staged, result_layout)


def _as_answer(value: Any, inputs: Splitter) -> Answer:
    # Integers within a tree are labels; a lone one comes from a schedule.
    return inputs.settings(value, (int, float) if is_plain(value) else (float,)), None


def run(parts: Parts, eagerly: Callable[[], Any]) -> Any:
    """Make the call that `parts` describes. `eagerly` makes the same call on upstream's objects."""
    inputs = Splitter()
    inputs.arrays, inputs.callables = parts.arrays[:], parts.callables[:]
    answers: list[Answer] = []
    heard: list[tuple[Any, Any]] = []
    while True:
        slot = _slot(parts.layout, answers, inputs.callables)
        try:
            outcome, computed = slot.call(*inputs.arrays)
        except Miss:
            update = functools.partial(_trace, parts, answers, inputs.callables)
            vars(update)["__name__"] = "optax"
            outcome, computed = slot.resolve(update, *inputs.arrays)
        if outcome.failed:
            break
        tree = outcome.assemble(computed, inputs.arrays, inputs.callables)
        if outcome.asks is None:
            return tree
        if len(answers) == _MAX_QUESTIONS:
            _slot(parts.layout, [], parts.callables).call = _give_up
            break
        fn = inputs.callables[outcome.asks]
        if not outcome.abstract:
            heard.append((fn, run_eagerly(fn, *tree[0], **tree[1])))
        try:
            if outcome.abstract:
                answers.append(_ask_abstractly(fn, tree, inputs))
            else:
                answers.append(_as_answer(heard[-1][1], inputs))
        except Exception:
            break
    return run_eagerly(_resume, parts, heard) if heard else run_eagerly(eagerly)


def _slot(layout: Key, answers: list[Answer], callables: list[Any]) -> Slot:
    if _one_off(answers):
        return Slot()
    pure = [fn for fn in callables if isinstance(fn, Pure)]
    key = layout, *[answer[0] for answer in answers], *map(id, pure)
    return _table.get(key) or _table.add(key, pure)


def _give_up(*arrays: Any) -> Any:
    outcome = _Outcome()
    outcome.failed = True
    return outcome, []


def _resume(parts: Parts, heard: list[tuple[Any, Any]]) -> Any:
    """Make the call un-jitted, without calling anything a second time."""

    def handle(stand_in: StandIn, args: Any, kwargs: Any) -> Any:
        if heard and heard[0][0] is stand_in.original:
            return heard.pop(0)[1]
        return stand_in.original(*args, **kwargs)

    asked = {id(fn) for fn, _ in heard}
    callables = [StandIn(fn, handle) if id(fn) in asked else fn for fn in parts.callables]
    return join_call(parts.layout, iter(parts.arrays), iter(callables))()
