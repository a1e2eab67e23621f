"""Each row of docs/symptoms.md: the symptom on upstream, and its absence with the row's fix.

All is counted, and nothing is timed. A program takes as arguments the names that its fix replaces.
"""

import contextlib
import functools
import gc
import itertools
import json
import re
import sys
import tracemalloc
import weakref
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import safetrain
from tests.optional_nnx import nnx, our_nnx
from tests.probes import ROOT, assert_same, compiles, gc_off, live_bytes, python

KEY = jax.random.key(0)
X = np.linspace(-1, 1, 15, dtype="f").reshape(5, 3)
TESTED = set()
full = functools.partial(pytest.param, marks=pytest.mark.full)


def row(when):
    """Marks a test as that of the row whose second cell is `when`."""
    TESTED.add(when)
    return lambda test: test


def test_every_row_has_a_test_and_every_test_a_row():
    lines = (ROOT / "docs" / "symptoms.md").read_text().splitlines()
    rows = [line.split("|")[2].strip() for line in lines if line.startswith("|")][2:]
    assert sorted(rows) == sorted(TESTED)


@pytest.fixture(autouse=True)
def _no_program_of_an_earlier_test():
    safetrain.clear_cache()


def compiles_in_rounds(run, warm_up=1):
    """How many programs `run(i)` compiles in each of two rounds after the warm-up."""
    counts = []
    for i in range(warm_up + 2):
        with compiles() as names:
            jax.block_until_ready(run(i))
        counts.append(len(names))
    return counts[warm_up:]


def assert_stops_compiling(upstream, fixed, warm_up=1):
    # The fix goes first, so that it cannot live on what upstream has compiled.
    assert compiles_in_rounds(fixed, warm_up) == [0, 0]
    assert min(compiles_in_rounds(upstream)) >= 1


@contextlib.contextmanager
def new_programs():
    """Yields a list that holds, after the block, the executables made in it that still live."""
    live = jax.extend.backend.get_backend().live_executables
    before, made = live(), []  # Held, so that no new one gets the id of an old one.
    yield made
    old = set(map(id, before))
    made += [program for program in live() if id(program) not in old]


def peak_bytes(programs):
    """What XLA plans for the largest of them."""
    return max(
        s.argument_size_in_bytes
        + s.output_size_in_bytes
        + s.temp_size_in_bytes
        - s.alias_size_in_bytes
        for s in (program.get_compiled_memory_stats() for program in programs)
    )


def square(model, x):
    return (model(x) ** 2).mean()


def mlp(activation=jnp.tanh):
    return eqx.nn.MLP(3, 3, 3, 1, activation, key=KEY)


# Memory grows every step

# JAX keeps a program for each exponent of `x**count`, so a loop over counts that the process has
# seen hides the leak. Each loop here starts at a count of its own.
_first_counts = itertools.count(1_000_000, 100)


def unjitted_updates(tx):
    params, first = jnp.asarray(X), next(_first_counts)
    state = jax.tree.map_with_path(
        lambda path, x: x + first if jax.tree_util.keystr(path).endswith(".count") else x,
        tx.init(params),
    )

    def step(i):
        nonlocal state
        loss = lambda p: (p**2).sum()
        extra = {"value": loss(params), "grad": 2 * params, "value_fn": loss}
        updates, state = optax.with_extra_args_support(tx).update(
            2 * params, state, params, **extra
        )
        return updates

    return step


@row("RAdam, un-jitted")
def test_radam():
    assert_stops_compiling(
        unjitted_updates(optax.radam(0.1)), unjitted_updates(safetrain.radam(0.1))
    )


def ctc(optax):
    logits, labels = jnp.asarray(X[None]), jnp.ones((1, 2), int)
    return lambda i: optax.ctc_loss(logits, jnp.zeros((1, 5)), labels, jnp.zeros((1, 2)))


OPTAX = {
    "lbfgs": lambda optax: unjitted_updates(optax.lbfgs()),
    "muon": lambda optax: unjitted_updates(optax.contrib.muon(0.1)),
    "prodigy": lambda optax: unjitted_updates(optax.contrib.prodigy()),
    "ctc_loss": ctc,
    "schedule": lambda optax: unjitted_updates(optax.sgd(lambda n: 0.99**n)),
}


@row("Un-jitted L-BFGS, Muon, Prodigy, `ctc_loss`, or a schedule like `0.99**n`")
@pytest.mark.parametrize("name", [*map(full, ["lbfgs", "muon", "prodigy", "ctc_loss"]), "schedule"])
def test_optax_names(name):
    assert_stops_compiling(OPTAX[name](optax), OPTAX[name](safetrain.optax))


def equinox_rnn(lax, cell):
    return lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(3), X)[0].sum()


def scan_of_a_cell(lax):
    cell = eqx.nn.GRUCell(3, 3, key=KEY)
    return lambda i: equinox_rnn(lax, cell)


def cond(lax):
    return lambda i: lax.cond(i % 2 == 0, lambda x: x + 1, lambda x: x * 2, X)


@row("An un-jitted `scan` or `cond`, as around an Equinox cell")
@pytest.mark.parametrize("program", [scan_of_a_cell, cond])
def test_control_flow(program):
    assert_stops_compiling(program(jax.lax), program(safetrain.lax))


class Block(nn.Module):
    layer: type = nn.Dense
    options: tuple = (3,)

    @nn.compact
    def __call__(self, x, *scanned):
        y = jnp.tanh(self.layer(*self.options)(x))
        return (y, None) if scanned else y


class Scanned(nn.Module):
    layer: type = nn.Dense
    options: tuple = (3,)

    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return blocks(self.layer, self.options)(x, None)[0]


def ones_for(model, x):
    """A Linen module's variables, without the compiles of its initializers."""
    return jax.tree.map(lambda s: np.ones(s.shape, s.dtype), jax.eval_shape(model.init, KEY, x))


@row("An un-jitted `nn.RNN` or `nn.scan`")
@pytest.mark.parametrize("model", [nn.RNN(nn.SimpleCell(3)), Scanned()], ids=["RNN", "scan"])
def test_linen_loops(model):
    variables = ones_for(model, X)
    assert_stops_compiling(
        lambda i: model.apply(variables, X), lambda i: safetrain.jit(model.apply)(variables, X)
    )


def nnx_rnn(nnx):
    cell = nnx.SimpleCell(3, 3, recurrent_kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    return nnx.RNN(cell), lambda model: square(model, X)


def nnx_scan(nnx):
    def loss(model):
        scan = nnx.scan(lambda m, h, x: m(h + x), in_axes=(None, nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(model, jnp.zeros(3), X).sum()

    return nnx.Linear(3, 3, rngs=nnx.Rngs(0)), loss


@row("An un-jitted `nnx.RNN` or `nnx.scan`")
@pytest.mark.parametrize("program", [nnx_rnn, nnx_scan])
@pytest.mark.parametrize("use", ["call", full("grad")])
def test_nnx_loops(program, use):
    def rounds(nnx):
        model, loss = program(nnx)
        return lambda i: (nnx.grad(loss) if use == "grad" else loss)(model)

    assert_stops_compiling(rounds(nnx), rounds(our_nnx))


# The programs for `python -m safetrain`.


def grad_of_linen_rnn(jit=lambda fn: fn):
    model = nn.RNN(nn.SimpleCell(3))
    variables = ones_for(model, X)
    return lambda i: jit(jax.grad(lambda v: model.apply(v, X).sum()))(variables)


def grad_of_nnx_rnn(jit=lambda fn: fn):
    model, loss = nnx_rnn(nnx)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    return lambda i: jit(jax.grad(lambda p: loss(nnx.merge(graph, p, rest, copy=True))))(params)


def filter_grad_of_scan(jit=lambda fn: fn):
    cell = eqx.nn.GRUCell(3, 3, key=KEY)
    return lambda i: jit(eqx.filter_grad(lambda cell: equinox_rnn(jax.lax, cell)))(cell)


def with_odeint():
    from jax.experimental.ode import odeint

    return lambda i: odeint(lambda y, t: -y, jnp.ones(2), jnp.arange(2.0))


def with_diffrax():
    import diffrax

    term = lambda: diffrax.ODETerm(lambda t, y, args: -y)
    return lambda i: diffrax.diffeqsolve(term(), diffrax.Euler(), 0, 1, 0.5, jnp.ones(2)).ys


def with_numpyro():
    import numpyro
    from numpyro.infer import HMC, MCMC

    def run(i):
        model = lambda: numpyro.sample("x", numpyro.distributions.Normal())
        mcmc = MCMC(HMC(model), num_warmup=2, num_samples=2, progress_bar=False)
        mcmc.run(KEY)
        return mcmc.get_samples()

    return run


def with_blackjax():
    import blackjax

    def run(i):
        hmc = blackjax.hmc(lambda x: -(x**2).sum(), 0.1, jnp.ones(2), 3)
        return hmc.step(KEY, hmc.init(jnp.ones(2)))[0].position

    return run


def equinox_step(model, tx, x):
    params = eqx.filter(model, eqx.is_array)
    updates, _ = tx.update(eqx.filter_grad(square)(model, x), tx.init(params))
    return eqx.apply_updates(model, updates).layers[0].weight


def equinox_trials(step):
    return lambda i: step(mlp(lambda x: jnp.tanh(x)), optax.sgd(0.1), X[0])


def filter_jit_sweep():
    return equinox_trials(eqx.filter_jit(equinox_step))


QUICK = filter_grad_of_scan, filter_jit_sweep
SLOW = grad_of_linen_rnn, grad_of_nnx_rnn, with_odeint, with_diffrax, with_numpyro, with_blackjax
UNDER_THE_FLAG = """
import json, sys
from tests import test_symptoms as tests
print(json.dumps({n: tests.compiles_in_rounds(getattr(tests, n)()) for n in sys.argv[1:]}))
"""


@functools.cache
def under_the_flag(programs):
    names = [program.__name__ for program in programs]
    return json.loads(python("-m", "safetrain", "-c", UNDER_THE_FLAG, *names).stdout)


def assert_the_flag_stops_compiling(program):
    assert under_the_flag(QUICK if program in QUICK else SLOW)[program.__name__] == [0, 0]
    assert min(compiles_in_rounds(program())) >= 1


@row("An un-jitted `jax.grad` or `eqx.filter_grad` of such a loop")
@pytest.mark.parametrize(
    "program", [filter_grad_of_scan, full(grad_of_linen_rnn), full(grad_of_nnx_rnn)]
)
def test_gradients_of_loops(program):
    assert compiles_in_rounds(program(safetrain.jit)) == [0, 0]
    assert_the_flag_stops_compiling(program)


@row("Inside diffrax, NumPyro, BlackJAX or `odeint`")
@pytest.mark.full
@pytest.mark.parametrize("program", [with_diffrax, with_numpyro, with_blackjax, with_odeint])
def test_libraries(program):
    assert_the_flag_stops_compiling(program)


@row("`nn.Sequential` on an old Flax")
def test_sequential_on_a_current_flax():
    # No Flax that has the leak runs on a supported JAX, so only the cure can be shown. The same
    # loop with its parameters kept on purpose shows that the count would see it.
    model = nn.Sequential([nn.Dense(3), nn.Dense(3)])
    start = jax.device_put(ones_for(model, X))

    def growth(keep):
        variables, sizes = start, []
        for _ in range(3):
            grads = jax.grad(lambda v: model.apply(v, X).sum())(variables)
            variables = jax.tree.map(jnp.subtract, variables, grads)
            keep(variables)
            sizes.append(live_bytes())
        return sizes[2] - sizes[1]

    with gc_off():
        assert growth(lambda variables: None) == 0
        assert growth([].append) == sum(x.nbytes for x in jax.tree.leaves(start))


# A crash after a few thousand steps


@row("Un-jitted `MultiSteps` or `apply_if_finite`")
@pytest.mark.parametrize("wrapper", ["MultiSteps", "apply_if_finite"])
def test_wrappers_keep_no_programs(wrapper):
    # The crash comes when the programs that are kept have taken all of the process's memory maps.
    def kept(optax):
        tx, grads = getattr(optax, wrapper)(optax.sgd(0.1), 2), jnp.asarray(X)
        _, state = tx.update(grads, tx.init(grads))
        with new_programs() as programs:
            for _ in range(3):
                _, state = tx.update(grads, state)
            gc.collect()
        return len(programs)

    assert kept(safetrain.optax) == 0
    assert kept(optax) >= 3


# Memory grows with every trial


def linen_trials(jit, make_tx):
    @jit
    def step(state, x):
        grads = jax.grad(lambda p: state.apply_fn(p, x).sum())(state.params)
        return state.apply_gradients(grads=grads)

    def trial(i):
        model = nn.Dense(3)
        state = TrainState.create(apply_fn=model.apply, params=ones_for(model, X), tx=make_tx(i))
        return step(state, X)

    return trial


@row("A Linen model or its optimizer is rebuilt")
def test_linen_sweep():
    make_tx = lambda i: optax.adam(0.1)
    assert_stops_compiling(linen_trials(jax.jit, make_tx), linen_trials(safetrain.jit, make_tx))


def nnx_step(nnx):
    @nnx.jit
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(square)(model, x)
        optimizer.update(model, grads)
        return loss

    return step


@row("An NNX model with a lambda, or its optimizer, is rebuilt")
@pytest.mark.parametrize("rebuilt", ["lambda", "optimizer"])
def test_nnx_sweep(rebuilt):
    def trials(step):
        shared = optax.sgd(0.1)

        def trial(i):  # With Flax's own classes: only the step's module has changed its import.
            activation = (lambda x: jnp.tanh(x)) if rebuilt == "lambda" else jnp.tanh
            model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(i)), activation)
            tx = optax.sgd(0.1) if rebuilt == "optimizer" else shared
            return step(model, nnx.Optimizer(model, tx, wrt=nnx.Param), X)

        return trial

    assert_stops_compiling(trials(nnx_step(nnx)), trials(nnx_step(our_nnx)))


@row("An Equinox model with a lambda, or its optimizer, is rebuilt")
def test_equinox_sweep():
    @safetrain.jit(static_argnames="rest")
    def step(arrays, rest):
        return equinox_step(*eqx.combine(arrays, rest))

    partitioned = equinox_trials(lambda *args: step(*eqx.partition(args, eqx.is_array)))
    assert compiles_in_rounds(partitioned) == [0, 0]
    assert_the_flag_stops_compiling(filter_jit_sweep)


@row("A rate, decay or other scalar changes")
@pytest.mark.parametrize("fix", ["jit", full("fit")])
def test_hyperparameters(fix):
    make_tx = lambda i: optax.adamw(0.013 * (i + 1), weight_decay=0.0017 * (i + 1))
    fixed = {
        "jit": linen_trials(safetrain.jit, make_tx),
        "fit": lambda i: safetrain.fit(lambda w, x: (x @ w).var(), X[0], make_tx(i), X).params,
    }
    assert_stops_compiling(linen_trials(jax.jit, make_tx), fixed[fix], warm_up=2)


ONE_TRIAL = """
import sys, jax, numpy as np
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
jax.jit(lambda w: w - float(sys.argv[1]) * w**3)(np.ones(4, "f"))
print(events.count("compile_requests_use_cache") - events.count("cache_hits"))
"""


@row("Hydra, SLURM, joblib or Ray, even with JAX's disk cache")
@pytest.mark.full
def test_a_process_for_each_trial(tmp_path):
    jaxs_cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for flag, expected in ((), [1, 1]), (("-m", "safetrain", "--cache"), [1, 0]):
        trials = [python(*flag, "-c", ONE_TRIAL, rate, **jaxs_cache) for rate in (0.1, 0.2)]
        assert [int(each.stdout) for each in trials] == expected


@row("A jitted method with a static `self`")
def test_static_self():
    def weights_outlive_their_model(jit):
        class Model:
            def __init__(self):
                self.weights = jnp.ones((3, 1024))

            def predict(self, x):
                return x @ self.weights

            predict = jit(predict, static_argnums=0)

        model = Model()
        model.predict(X).block_until_ready()
        weights = weakref.ref(model.weights)
        del model
        gc.collect()
        return weights() is not None

    assert not weights_outlive_their_model(safetrain.jit)
    assert weights_outlive_their_model(jax.jit)


# Some calls are slow, and memory grows


def count_compiles(fn, inputs):
    with compiles() as names:
        results = [fn(x) for x in inputs]
    return len(names), results


@row("The lengths of the sequences vary")
def test_lengths():
    batches = [np.arange(2 * n, dtype="f").reshape(2, n) for n in (5, 7, 9, 12, 16)]
    theirs, expected = count_compiles(jax.jit(lambda x: x.mean(1)), batches)
    masked = jax.jit(lambda x, mask: x.mean(1, where=mask))
    ours, results = count_compiles(lambda x: masked(*safetrain.pad_to_bucket(x)), batches)
    assert (theirs, ours) == (5, 2)  # 8 and 16.
    assert_same(results, expected)


@row("The last batch is short, in training")
def test_short_last_batch():
    def gradient(batch, mask=None):
        return jax.grad(lambda w: ((batch[0] @ w - batch[1]) ** 2).mean(where=mask))(X[0])

    batches = [(X[:n], X[:n, 0]) for n in (5, 2, 5, 3)]
    theirs, expected = count_compiles(jax.jit(gradient), batches)
    masked = jax.jit(gradient)
    ours, results = count_compiles(
        lambda batch: masked(*safetrain.pad_to_bucket(batch, axis=0, buckets=[5])), batches
    )
    assert (theirs, ours) == (3, 1)
    assert_same(results, expected)


@row("The number of rows varies, in prediction")
def test_rows_in_prediction():
    model, inputs = nn.Dense(2), [np.resize(X, (n, 3)) for n in (3, 70, 300)]
    variables = ones_for(model, X)
    theirs, expected = count_compiles(functools.partial(jax.jit(model.apply), variables), inputs)
    ours, results = count_compiles(safetrain.inference(model, variables).batched, inputs)
    assert (theirs, ours) == (3, 1)
    assert_same(results, expected)


# A fit runs out of memory


def fit_by_hand(loss_fn, model, tx, data, callback=lambda *args: None):
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    state = tx.init(params)

    @jax.jit
    def step(params, state, batch):
        grads = jax.grad(lambda p: loss_fn(eqx.combine(p, rest), batch))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state = step(params, state, data)
    callback()
    return step  # With which its program lives on, to be looked at.


def interrupt(*args):
    raise KeyboardInterrupt


MODELS = {
    "pytree": lambda: (lambda w, x: (x @ w).var(), jnp.ones(3)),
    "nnx": lambda: (square, nnx.Linear(3, 3, rngs=nnx.Rngs(0))),
    "equinox": lambda: (lambda model, x: square(jax.vmap(model), x), mlp(lambda x: jnp.tanh(x))),
}


@row("EM, cross-validation, a notebook")
@pytest.mark.parametrize("kind", ["pytree", full("nnx"), full("equinox")])
def test_repeated_fits(kind):
    def rounds(fit):
        return lambda i: fit(*MODELS[kind](), optax.adam(0.1), X)

    def left_by_an_interrupt(fit):
        args = *MODELS[kind](), optax.adam(0.1), X
        with gc_off():
            before = live_bytes()
            with pytest.raises(KeyboardInterrupt) as kept:  # As a notebook keeps its last error.
                fit(*args, callback=interrupt)
            left = live_bytes() - before
            del kept
        return left

    assert_stops_compiling(rounds(fit_by_hand), rounds(safetrain.fit))
    assert left_by_an_interrupt(safetrain.fit) == 0
    assert left_by_an_interrupt(fit_by_hand) > 0


def planned_bytes(train):
    with new_programs() as programs:
        kept = train()
    del kept
    return peak_bytes(programs)


@row("The step does not donate")
@pytest.mark.parametrize(("fix", "copies"), [("train_step", 3), ("fit", 5)])
def test_donation(fix, copies):
    weights, x = np.ones((1024, 1536), "f"), np.ones((1, 1024), "f")
    loss_fn, tx = lambda w, x: (x @ w).var(), optax.adam(0.1)
    step = safetrain.train_step(loss_fn, tx)
    fixed = {
        "fit": lambda: safetrain.fit(loss_fn, weights, tx, x),
        "train_step": lambda: step(step.init(weights), x),
    }
    # With Adam, the state is three times the weights, and upstream's step holds two states.
    # `fit` has temporaries besides, since it checks the gradients before it applies them.
    assert planned_bytes(fixed[fix]) < (copies + 0.1) * weights.nbytes
    assert planned_bytes(lambda: fit_by_hand(loss_fn, weights, tx, x)) >= 6 * weights.nbytes


@row("Frozen weights are copied, or have optimizer state")
@pytest.mark.parametrize("kind", ["nnx", full("pytree")])
def test_frozen_weights(kind):
    x, tx, frozen_bytes = np.ones((1, 512), "f"), optax.adam(0.1), 4 * 512 * 512
    if kind == "nnx":
        ones = nnx.initializers.ones
        model = nnx.LoRALinear(
            512, 512, lora_rank=1, kernel_init=ones, a_initializer=ones, rngs=nnx.Rngs(0)
        )
        loss_fn, wrt = square, nnx.LoRAParam

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(square, argnums=nnx.DiffState(0, wrt))(model, x))

        upstream = lambda: step(model, nnx.Optimizer(model, tx, wrt=wrt))
    else:
        model, wrt = {"base": jnp.ones((512, 512)), "bias": x}, {"base": False, "bias": True}
        loss_fn = lambda p, x: (x @ jax.lax.stop_gradient(p["base"]) + p["bias"]).var()
        upstream = lambda: fit_by_hand(loss_fn, model, tx, x)
    # The excess is the table in which `fit` keeps small data.
    assert planned_bytes(lambda: safetrain.fit(loss_fn, model, tx, x, wrt=wrt)) < 1.6 * frozen_bytes
    assert planned_bytes(upstream) >= 2 * frozen_bytes


@row("The data is loaded whole")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_map(tmp_path):
    path, size = tmp_path / "data.npy", 64 << 20
    np.save(path, np.ones((size // 4096, 1024), "f"))

    def peak(train):
        """NumPy's allocations, and the pages of the file that are in the process."""
        mapped = [0]

        def sample(step, metrics):
            if step % 8 == 1:
                smaps = Path("/proc/self/smaps").read_text().partition(str(path))[2]
                mapped.extend(int(n) << 10 for n in re.findall(r"Rss: +(\d+)", smaps[:500]))

        tracemalloc.start()
        try:
            train(sample)
            return tracemalloc.get_traced_memory()[1] + max(mapped)
        finally:
            tracemalloc.stop()

    def by_hand(mmap_mode, sample):
        data = np.load(path, mmap_mode=mmap_mode)
        for step, rows in enumerate(
            np.random.default_rng(0).permutation(len(data)).reshape(-1, 512)
        ):
            sample(step, data[rows].mean())

    def fixed(sample):
        loss_fn, data = lambda w, x: (x * w).mean(), np.load(path, mmap_mode="r")
        safetrain.fit(loss_fn, 0.0, optax.sgd(0.1), data, batch_size=512, on_step=sample)

    fixed(lambda *args: None)  # Its imports are no data.
    assert peak(fixed) < size / 2
    assert peak(functools.partial(by_hand, None)) >= size
    assert peak(functools.partial(by_hand, "r")) >= 0.9 * size  # So a map alone is no cure.


# Escaped tracers


@row("The output is stored, not returned")
def test_stored_output():
    outputs, weights = [], X.T
    returns = lambda w, x: x @ w
    stores = lambda w, x: outputs.append(x @ w)
    multiplies = lambda fn: "dot_general" in jax.jit(fn).lower(weights, X).as_text()
    assert multiplies(returns) and not multiplies(stores)
    outputs.clear()
    with pytest.raises(safetrain.TracerEscapeError):
        safetrain.inference(stores, weights)(X)
    outputs.clear()
    with pytest.raises(safetrain.SafetrainError, match="array"):
        safetrain.throughput(jax.jit(stores), weights, X, seconds=0.01)
    outputs.clear()
    assert_same(safetrain.inference(returns, weights)(X), X @ weights)


@row("A tracer escaped earlier")
def test_escaped_tracer():
    losses = []
    jax.jit(lambda x: losses.append(x.sum()))(X)
    with pytest.raises(jax.errors.UnexpectedTracerError):
        losses.pop() + 1
    with pytest.raises(safetrain.TracerEscapeError, match=r"losses\[0\]"):
        safetrain.jit(lambda x: losses.append(x.sum()))(X)
    losses[:] = [safetrain.jit(lambda x: x.sum())(X)]
    assert_same(losses.pop() + 1, X.sum() + 1)


# Slow compiles and slow steps


def lowered_gradient(model, x):
    gradient = jax.jit(jax.grad(lambda variables, x: model.apply(variables, x).sum()))
    return gradient.trace(ones_for(model, x), x).lower(lowering_platforms=("cpu",)).as_text()


@row("One block, repeated many times")
@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_depth(kind):
    if kind == "linen":
        lower = lambda model: lowered_gradient(model, X)
        listed = lambda n: nn.Sequential([Block() for _ in range(n)])
        repeated = lambda n: safetrain.Repeat(Block(), n)
    else:
        lower = lambda model: jax.jit(jax.grad(square)).lower(model, X).as_text()
        block = lambda rngs: nnx.Linear(3, 3, rngs=rngs)
        listed = lambda n: nnx.Sequential(*(block(nnx.Rngs(i)) for i in range(n)))
        repeated = lambda n: our_nnx.Repeat(block, n, rngs=nnx.Rngs(0))
    lines = lambda model: lower(model).count("\n")
    assert lines(repeated(12)) == lines(repeated(2))
    assert lines(listed(12)) > 3 * lines(listed(2))


@row("The weights are closed over, before jax 0.12")
@pytest.mark.parametrize("kind", ["linen", full("nnx"), full("equinox")])
def test_closed_over_weights(kind):
    x, weight_bytes = np.ones(64, "f"), 4 * 64 * 64
    if kind == "linen":
        args = model, variables = nn.Dense(64), jax.device_put(ones_for(nn.Dense(64), x))
        forward = lambda x: model.apply(variables, x)
    else:
        model = (
            nnx.Linear(64, 64, rngs=nnx.Rngs(0))
            if kind == "nnx"
            else eqx.nn.Linear(64, 64, key=KEY)
        )
        args, forward = (model,), lambda x: model(x)

    def weights_are_arguments(predict):
        with new_programs() as programs:
            predict(x)
        sizes = [p.get_compiled_memory_stats().argument_size_in_bytes for p in programs]
        return max(sizes) >= weight_bytes

    assert weights_are_arguments(safetrain.inference(*args))
    # From 0.12 on, JAX passes them as arguments itself, and there is no symptom to show.
    assert weights_are_arguments(jax.jit(forward)) == (jax.__version_info__ >= (0, 12))


@row("Convolutions on the CPU")
def test_convolutions_in_a_loop():
    # Inside a loop, XLA's fast CPU kernel takes only this layout.
    fast, conv = {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}, (nn.Conv, (4, (3, 3)))

    def layouts(model):
        text = lowered_gradient(model, np.ones((2, 6, 6, 4), "f"))
        return set(re.findall(r"dim_numbers = (.*?), window", text))

    assert layouts(safetrain.Repeat(Block(*conv), 3)) == fast
    assert layouts(Scanned(*conv)) > fast


@row("`nnx.jit` on many small layers")
def test_nnx_step_does_not_walk_the_graph():
    def python_calls(nnx, depth):
        model = nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(i)) for i in range(depth)))
        step, calls = nnx_step(nnx), []
        args = model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), X
        for _ in range(3):
            step(*args)
        profile = sys.getprofile()
        gc.disable()  # A collection would run the callbacks of other tests' objects.
        sys.setprofile(lambda frame, event, arg: calls.append(event))
        try:
            step(*args)
        finally:
            sys.setprofile(profile)
            gc.enable()
        return calls.count("call")

    for_each_layer = lambda nnx: (python_calls(nnx, 6) - python_calls(nnx, 2)) / 4
    assert for_each_layer(our_nnx) <= 4
    assert for_each_layer(nnx) >= 100


@row("`MultiSteps`, jitted")
def test_accumulation():
    def inner_updates_in_eight_steps(optax):
        runs = []

        def update(grads, params):
            jax.debug.callback(lambda: runs.append(None))
            return grads

        tx = optax.MultiSteps(optax.stateless(update), 4)
        step, state = jax.jit(tx.update), tx.init(X)
        for _ in range(8):
            _, state = step(X, state)
        jax.effects_barrier()
        return len(runs)

    assert inner_updates_in_eight_steps(safetrain.optax) == 2
    assert inner_updates_in_eight_steps(optax) == 8


@row("Meta-learning, `jax_debug_nans`")
def test_nans_in_radam():
    def meta_gradient(radam):
        def loss(rate):
            tx, w = radam(rate), jnp.ones(())
            state = tx.init(w)
            for _ in range(4):
                update, state = tx.update(2 * w, state)
                w += update
            return w**2

        return jax.jit(jax.grad(loss))(0.1)

    def debugged_steps(radam):
        tx, w = radam(0.1), jnp.ones(())
        state = tx.init(w)
        with jax.debug_nans():
            for _ in range(4):
                update, state = tx.update(w, state)
        return update

    assert np.isfinite(meta_gradient(safetrain.radam))
    assert np.isfinite(debugged_steps(safetrain.radam))
    assert np.isnan(meta_gradient(optax.radam))
    with pytest.raises(FloatingPointError):
        debugged_steps(optax.radam)
