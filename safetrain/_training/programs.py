"""What one dispatch computes: the steps of a chunk, or one batch's validation."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from safetrain._compile.tracing import TracedCall
from safetrain._jax.convolution import with_loop_convolutions
from safetrain._jax.traces import current_trace, freed_on_error
from safetrain._training.chunks import ShortSteps
from safetrain._training.model import Numbered
from safetrain._training.objective import Carry, Objective, OnNan, Report, Window
from safetrain._types import PyTree

Checked = tuple[Carry, jax.Array]
"""The carry, and whether every step so far was finite."""

Looping = tuple[jax.Array, Checked, Report]
"""What a loop carries: the steps that it has taken, their result, and a report with a row each."""


def train(
    objective: Objective,
    structure: PyTreeDef,
    on_nan: OnNan,
    leaves: list[jax.Array],
    ok: jax.Array,
    frozen: Numbered,
    groups: list[PyTree],
    short: ShortSteps | None,
    table: PyTree | None,
    steps: jax.Array,
) -> tuple[list[jax.Array], jax.Array, tuple[jax.Array, Report]]:
    """Take the `steps` steps of one chunk. `Chunk` describes `groups`, `short` and `table`.

    Returns:
        The next `leaves` of the carry, the next `ok`, the number of good steps and their report.
    """
    start, opt_tree = structure.unflatten(leaves).flattened()

    def step(on_nan: OnNan, state: Checked, window: Window) -> tuple[PyTree, Report]:
        if table is not None:
            window = [_rows(table, numbers) for numbers in window]
        carry, report, ok = objective.step(state[0], frozen, window, opt_tree, state[1], on_nan)
        return (carry, ok), report

    def run() -> tuple[Checked, Report]:
        if _capacity(groups) == 1:
            alone = OnNan.BRANCH if on_nan is OnNan.REPLAY else on_nan
            state, report = step(alone, (start, ok), _at(groups, 0))
            return state, jax.tree.map(lambda x: x[None], report)
        if on_nan is OnNan.SELECT:
            body = freed_on_error(current_trace())(functools.partial(step, on_nan))
            return jax.lax.scan(body, (start, ok), groups)
        return _while_finite(step, on_nan, (start, ok), groups, short, steps)

    (carry, still_ok), report = with_loop_convolutions(run)
    return jax.tree.leaves(carry), still_ok, (carry.step - start.step, report)


def _while_finite(
    step: Callable[[OnNan, Checked, Window], tuple[Checked, Report]],
    on_nan: OnNan,
    state: Checked,
    groups: list[PyTree],
    short: ShortSteps | None,
    steps: jax.Array,
) -> tuple[Checked, Report]:
    """Take up to `steps` steps. The report has a row for each slot of `groups`."""

    def stage(groups: list[PyTree]) -> TracedCall:
        return TracedCall.of(functools.partial(step, on_nan), (state, _at(groups, 0)))

    # Traced outside the loop, because the loop must be given the names of its metrics.
    full_step = stage(groups)
    if on_nan is OnNan.REPLAY and full_step.jaxpr.effects:  # A print must not be repeated.
        return _while_finite(step, OnNan.BRANCH, state, groups, short, steps)

    def advance(
        once: TracedCall, window: Callable[[jax.Array], Window], looping: Looping
    ) -> Looping:
        i, state, reports = looping
        state, report = once.evaluate(state, window(i))
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=i, axis=0)
        return i + 1, state, jax.tree.map(write, reports, report)

    def take(count: jax.Array, reports: Report) -> Looping:
        def has_more(looping: Looping) -> jax.Array:
            i, (_, ok), _ = looping
            return (i < count) & ok

        start: PyTree = np.uint32(0), state, reports
        full = functools.partial(advance, full_step, functools.partial(_at, groups))
        if short is None:
            return jax.lax.while_loop(has_more, full, start)
        slot = functools.partial(_at, short.slots)
        last = functools.partial(advance, stage(short.groups), lambda i: _at(short.groups, slot(i)))

        def epoch(looping: Looping) -> Looping:
            # The full steps and then the short one. A `cond` between them would copy the state.
            looping = jax.lax.while_loop(lambda x: has_more(x) & (slot(x[0]) < 0), full, looping)
            return jax.lax.while_loop(lambda x: has_more(x) & (slot(x[0]) >= 0), last, looping)

        return jax.lax.while_loop(has_more, epoch, start)

    outline = full_step.out_tree.unflatten(full_step.jaxpr.outvars)[1]
    reports = jax.tree.map(lambda x: jnp.zeros((_capacity(groups), *x.aval.shape)), outline)
    if on_nan is not OnNan.REPLAY:
        return take(steps, reports)[1:]

    def attempt(trying: PyTree) -> PyTree:
        """If a step fails, the next attempt starts again and stops just before it."""
        _, count, (_, was_ok), reports = trying
        taken, (carry, ok), reports = take(count, reports)
        return ~ok & (taken > 0), taken - 1, (carry, was_ok & ok), reports

    return jax.lax.while_loop(lambda x: x[0], attempt, (True, steps, state, reports))[2:]


def evaluate(
    objective: Objective,
    structure: PyTreeDef,
    leaves: list[jax.Array],
    frozen: Numbered,
    groups: list[PyTree],
    index: jax.Array,
) -> Report:
    report = objective.evaluate(structure.unflatten(leaves), frozen, _at(groups, 0), index)
    return jax.tree.map(lambda x: x[None], report)


def _rows(table: PyTree, numbers: jax.Array) -> PyTree:
    def take(x: jax.Array) -> jax.Array:
        return x.at[numbers].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(take, table)


def _capacity(groups: list[PyTree]) -> int:
    return len(jax.tree.leaves(groups)[0])


def _at(groups: PyTree, index: int | jax.Array) -> PyTree:
    if isinstance(index, int):
        return jax.tree.map(lambda x: jax.lax.index_in_dim(x, index, keepdims=False), groups)
    take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda x: take(x, index, keepdims=False), groups)
