"""What one dispatch computes: the steps of a chunk, or one batch's validation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from safetrain._compile.staging import Staged
from safetrain._jax.convolution import with_loop_convolutions
from safetrain._training.chunks import ShortSteps
from safetrain._training.model import Numbered
from safetrain._training.objective import Carry, Objective, OnNan, Report

State = tuple[Carry, Any]
"""The carry, and whether every step so far was finite."""


def train(
    objective: Objective,
    structure: Any,
    on_nan: OnNan,
    leaves: list[Any],
    ok: Any,
    frozen: Numbered,
    groups: list[Any],
    short: ShortSteps | None,
    table: Any,
    steps: Any,
) -> Any:
    """Take the steps of one chunk."""
    start, opt_tree = structure.unflatten(leaves).flattened()

    def step(on_nan: OnNan, state: State, window: list[Any]) -> tuple[State, Report]:
        if table is not None:
            window = [_rows(table, numbers) for numbers in window]
        carry, report, ok = objective.step(state[0], frozen, window, opt_tree, state[1], on_nan)
        return (carry, ok), report

    def run() -> Any:
        if _capacity(groups) == 1:
            alone = OnNan.BRANCH if on_nan is OnNan.REPLAY else on_nan
            state, report = step(alone, (start, ok), _at(groups, 0))
            return state, jax.tree.map(lambda x: x[None], report)
        if on_nan is OnNan.SELECT:
            return jax.lax.scan(functools.partial(step, on_nan), (start, ok), groups)
        return _while_finite(step, on_nan, (start, ok), groups, short, steps)

    (carry, still_ok), report = with_loop_convolutions(run)
    return jax.tree.leaves(carry), still_ok, (carry.step - start.step, report)


def _while_finite(
    step: Callable[..., Any],
    on_nan: OnNan,
    state: State,
    groups: list[Any],
    short: ShortSteps | None,
    steps: Any,
) -> tuple[State, Report]:
    """Take up to `steps` steps. The report has a row for each slot."""

    def stage(groups: list[Any]) -> Staged:
        return Staged.of(functools.partial(step, on_nan), (state, _at(groups, 0)))

    # Traced outside the loop, because the loop must be given the names of its metrics.
    full_step = stage(groups)
    if on_nan is OnNan.REPLAY and full_step.jaxpr.effects:  # A print must not be repeated.
        return _while_finite(step, OnNan.BRANCH, state, groups, short, steps)

    def advance(once: Staged, window: Callable[[Any], list[Any]], looping: Any) -> Any:
        i, state, reports = looping
        state, report = once.evaluate(state, window(i))
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=i, axis=0)
        return i + 1, state, jax.tree.map(write, reports, report)

    def take(count: Any, reports: Report) -> Any:
        def has_more(looping: Any) -> Any:
            i, (_, ok), _ = looping
            return (i < count) & ok

        full = functools.partial(advance, full_step, functools.partial(_at, groups))
        if short is None:
            return jax.lax.while_loop(has_more, full, (np.uint32(0), state, reports))
        slot = functools.partial(_at, short.slots)
        last = functools.partial(advance, stage(short.groups), lambda i: _at(short.groups, slot(i)))

        def epoch(looping: Any) -> Any:
            # Loops and not a `cond`, which would copy the state.
            looping = jax.lax.while_loop(lambda x: has_more(x) & (slot(x[0]) < 0), full, looping)
            return jax.lax.while_loop(lambda x: has_more(x) & (slot(x[0]) >= 0), last, looping)

        return jax.lax.while_loop(has_more, epoch, (np.uint32(0), state, reports))

    outline = full_step.out_tree.unflatten(full_step.jaxpr.outvars)[1]
    reports = jax.tree.map(lambda x: jnp.zeros((_capacity(groups), *x.aval.shape)), outline)
    if on_nan is OnNan.BRANCH:
        return take(steps, reports)[1:]

    def attempt(trying: Any) -> Any:
        """If a step fails, the next attempt starts again and stops just before it."""
        _, count, (_, was_ok), reports = trying
        taken, (carry, ok), reports = take(count, reports)
        return ~ok & (taken > 0), taken - 1, (carry, was_ok & ok), reports

    return jax.lax.while_loop(lambda x: x[0], attempt, (True, steps, state, reports))[2:]


def evaluate(
    objective: Objective,
    structure: Any,
    leaves: list[Any],
    frozen: Numbered,
    groups: list[Any],
    index: Any,
) -> Report:
    report = objective.evaluate(structure.unflatten(leaves), frozen, _at(groups, 0), index)
    return jax.tree.map(lambda x: x[None], report)


def _rows(table: Any, numbers: Any) -> Any:
    def take(x: Any) -> Any:
        return x.at[numbers].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(take, table)


def _capacity(groups: list[Any]) -> int:
    return len(jax.tree.leaves(groups)[0])


def _at(groups: Any, index: Any) -> Any:
    if isinstance(index, int):
        return jax.tree.map(lambda x: jax.lax.index_in_dim(x, index, keepdims=False), groups)
    take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda x: take(x, index, keepdims=False), groups)
