"""Every factory, schedule and utility, crossed with every invariant. `--full` runs all rows."""

import copy
import pickle
import types

import jax
import numpy as np
import optax as upstream
import pytest

from benchmarks.workloads import optax_table as table
from safetrain import optax
from safetrain._optimizers import runner
from safetrain._optimizers.namespace import is_submodule
from tests.probes import assert_same, compiles, no_compiles

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ROWS = [*table.FACTORIES, *table.SCHEDULES, *table.UTILITIES]
QUICK = {*table.RECOMPILING, *ROWS[::8]}
BATCHES = [table.batch(i) for i in range(4)]
GROWS = {"monitor"}  # Its first update adds entries to its state.
REWRITTEN = {"radam", "scale_by_radam", "MultiSteps"}  # Ours compute in another way.
# These return the caller's own container of gradients, which only un-jitted code can do.
HAND_BACK = {
    *("identity", "monitor", "snapshot"),
    "experimental.aggregating.track_per_element_mean_and_variance_with_ema",
}
HOLD_CALLABLES = {
    *("conditionally_mask", "conditionally_transform", "measure_with_ema", "monitor"),
    *("snapshot", "stateless", "stateless_with_tree_map"),
}


def rows(names):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.full) for name in names]


def public(module, prefix=""):
    for name, value in vars(module).items():
        if name.startswith("_"):
            continue
        yield prefix + name, value
        if is_submodule(value, module):
            yield from public(value, f"{prefix}{name}.")


def test_the_table_covers_the_installed_optax():
    covered = {id(table.find(upstream, name)) for name in ROWS}
    missing = [
        name
        for name, value in public(upstream)
        if id(value) not in covered and table.find(optax, name) is not value
        if not isinstance(value, types.ModuleType)
    ]
    assert missing == []
    assert len(table.RECOMPILING) == 36
    assert set(table.RECOMPILING) <= set(ROWS)


def run(state, step, batches):
    results = []
    for batch in batches:
        result, state = step(state, batch)
        results.append((result, state))
    return results


@pytest.mark.parametrize("name", rows(ROWS))
def test_same_results_and_state_without_recompiling(name):
    state, step = table.row(optax, name)
    warm_up = 2 if name in GROWS else 1
    ours = run(state, step, BATCHES[:warm_up])
    with no_compiles():
        ours += run(ours[-1][1], step, BATCHES[warm_up:])
    first, step = table.row(upstream, name)
    assert_same(state, first)
    if name in table.RECOMPILING:
        step = jax.jit(step)  # Un-jitted, these take seconds a step.
    assert_same(ours, run(first, step, BATCHES), rtol=2e-3, atol=2e-5)


@pytest.mark.parametrize("name", rows(table.FACTORIES))
def test_compiled_donatable_and_the_same_program(name, monkeypatch):
    state, step = table.row(optax, name)
    with monkeypatch.context() as patch:
        if name not in HAND_BACK:
            patch.setattr(runner, "run_eagerly", _only_for_users)
        step(state, BATCHES[0])
    jitted = jax.jit(step, donate_argnums=0)
    for _ in range(2 if name in GROWS else 1):
        state = jitted(state, BATCHES[0])[1]
    with no_compiles():
        jitted(state, BATCHES[1])
    if name not in REWRITTEN:
        assert program(step, state) == program(table.row(upstream, name)[1], state)


def program(step, state):
    """What XLA is given. Unlike a printed jaxpr, it has every constant to the last bit."""
    return jax.jit(step, donate_argnums=0).lower(state, BATCHES[0]).as_text().splitlines()


def test_the_comparison_of_programs_sees_one_planted_bit():
    def program_of(rate):
        tx = optax.sgd(rate)
        return program(lambda state, batch: tx.update(batch["x"], state), tx.init(BATCHES[0]["x"]))

    rate = np.float32(0.1)
    planted = program_of(np.nextafter(rate, 1))
    assert len(planted) == len(program_of(rate))
    assert planted != program_of(rate) == program_of(rate)


def _only_for_users(fn, *args, **kwargs):
    assert args, "the update fell back to the un-jitted path"
    assert fn is not runner._resume, "the update fell back to the un-jitted path"
    return fn(*args, **kwargs)


@pytest.mark.parametrize("name", [*table.FACTORIES, *table.SCHEDULES])
def test_equal_by_value(name):
    one, other = table.build(optax, name), table.build(optax, name)
    copies = other, pickle.loads(pickle.dumps(one))
    assert one == copy.deepcopy(one)
    assert [one == each for each in copies] == [name not in HOLD_CALLABLES] * 2
    assert name in HOLD_CALLABLES or hash(one) == hash(other)
    if name in table.FACTORIES:
        assert isinstance(one, type(table.build(upstream, name)))


def test_the_probe_sees_upstream_recompile():
    state, step = table.row(upstream, "apply_if_finite")
    state = step(state, BATCHES[0])[1]
    with compiles() as names:
        step(state, BATCHES[1])
    assert names
