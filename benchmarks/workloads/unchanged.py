"""Programs that leak upstream, and in which no line knows of safetrain.

Each returns a function that does round `i`. With `well`, it is rewritten as an expert would, so
that upstream compiles once. Each imports its own libraries, so that `install()` can come first.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Round = Callable[[int], Any]


def _normal(*shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def _rate(i: int) -> float:
    return 1e-2 * (1 + i % 500 / 101)


def _slope(i: int) -> float:
    return 0.1 + i % 500 / 997


def optimizer_loop(name: str, well: bool) -> Round:
    import optax

    tx: Any = optax.radam(1e-2) if name == "radam" else optax.MultiSteps(optax.adam(1e-2), 4)
    x, y = _normal(32, 8), _normal(32, 4, seed=1)
    params = {"w": _normal(8, 4, seed=2), "b": jnp.zeros(4)}
    state = [params, tx.init(params)]

    def step(params: Any, opt_state: Any) -> Any:
        grads = jax.grad(lambda p: ((x @ p["w"] + p["b"] - y) ** 2).mean())(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    call = jax.jit(step) if well else step

    def one_step(i: int) -> Any:
        state[:] = call(*state)
        return state[0]

    return one_step


def linen_rnn(gradient: bool, well: bool) -> Round:
    import flax.linen as nn

    model, x = nn.RNN(nn.GRUCell(16)), _normal(4, 16, 8)
    variables = model.init(jax.random.key(0), x)

    def loss(variables: Any, x: jax.Array) -> jax.Array:
        return nn.relu(jnp.asarray(model.apply(variables, x))).mean()

    call: Any = jax.grad(loss) if gradient else loss
    call = jax.jit(call) if well else call
    return lambda i: call(variables, x + _slope(i))


def nnx_rnn(gradient: bool, well: bool) -> Round:
    from flax import nnx

    model, x = nnx.RNN(nnx.GRUCell(8, 16, rngs=nnx.Rngs(0))), _normal(4, 16, 8)

    def loss(model: Any, x: jax.Array) -> jax.Array:
        return nnx.relu(model(x)).mean()

    call: Any = nnx.grad(loss) if gradient else loss
    call = nnx.jit_partial(call, model, graph=False) if well else functools.partial(call, model)
    return lambda i: call(x + _slope(i))


def _ten_steps(step: Callable[[Any], Any], state: Any, scanned: bool) -> Any:
    if scanned:
        return jax.lax.scan(lambda state, _: (step(state), None), state, length=10)[0]
    for _ in range(10):
        state = step(state)
    return state


def _sweep(trial: Callable[..., Any], well: bool) -> Round:
    """Rounds of `trial(seed, slope, rate)`. Rewritten, the whole of it is jitted once."""
    call = jax.jit(trial) if well else trial
    return lambda i: call(i, _slope(i), _rate(i))


def linen_sweep(well: bool) -> Round:
    import flax.linen as nn
    import optax
    from flax.training.train_state import TrainState

    class Net(nn.Module):
        slope: Any

        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            return nn.Dense(4)(nn.leaky_relu(nn.Dense(16)(x), self.slope))

    def step(state: TrainState, x: jax.Array) -> TrainState:
        grads = jax.grad(lambda p: (state.apply_fn(p, x) ** 2).mean())(state.params)
        return state.apply_gradients(grads=grads)

    x, call = _normal(32, 8), step if well else jax.jit(step)

    def trial(seed: Any, slope: Any, rate: Any) -> Any:
        model = Net(slope)
        params = model.init(jax.random.key(seed), x)
        state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(rate))
        return _ten_steps(lambda state: call(state, x), state, well).params

    return _sweep(trial, well)


def nnx_sweep(well: bool) -> Round:
    import optax
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, slope: Any, rngs: nnx.Rngs) -> None:
            self.first, self.second = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 4, rngs=rngs)
            self.slope = slope

        def __call__(self, x: jax.Array) -> jax.Array:
            return self.second(nnx.leaky_relu(self.first(x), self.slope))

    def update(model: Net, optimizer: Any, x: jax.Array) -> None:
        optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))

    x = _normal(32, 8)
    call: Any = update if well else nnx.jit(update)

    def step(nodes: Any) -> Any:
        call(*nodes, x)
        return nodes

    def trial(seed: Any, slope: Any, rate: Any) -> Any:
        model = Net(slope, nnx.Rngs(jax.random.key(seed)))
        nodes = model, nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)
        return nnx.state(_ten_steps(step, nodes, well)[0], nnx.Param)

    return _sweep(trial, well)


def equinox_sweep(well: bool) -> Round:
    import equinox as eqx
    import optax

    @eqx.filter_jit
    def update(model: Any, tx: Any, state: Any, x: jax.Array, slope: Any) -> Any:
        def loss(model: Any) -> jax.Array:
            return (jax.nn.leaky_relu(jax.vmap(model)(x), slope) ** 2).mean()

        updates, state = tx.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    x = _normal(32, 8)

    def trial(seed: Any, slope: Any, rate: Any) -> Any:
        model, tx = eqx.nn.MLP(8, 4, 16, 1, key=jax.random.key(seed)), optax.adam(rate)
        params, rest = eqx.partition(model, eqx.is_array)

        def step(carry: Any) -> Any:
            model, state = update(eqx.combine(carry[0], rest), tx, carry[1], x, slope)
            return eqx.filter(model, eqx.is_array), state

        return _ten_steps(step, (params, tx.init(params)), well)[0]

    return _sweep(trial, well)


def _oscillator(y: Any, damping: Any) -> jax.Array:
    return jnp.stack([y[1], -y[0] - damping * y[1]])


def odeint(well: bool) -> Round:
    from jax.experimental.ode import odeint

    start, times = jnp.array([1.0, 0.0]), jnp.linspace(0.0, 5.0, 8)

    def field(y: jax.Array, t: jax.Array, damping: float) -> jax.Array:
        return _oscillator(y, damping)

    def solve(i: int) -> Any:
        if well:
            return odeint(field, start, times, _slope(i))
        return odeint(lambda y, t: _oscillator(y, _slope(i)), start, times)

    return solve


def diffrax(well: bool) -> Round:
    import diffrax

    start = jnp.array([1.0, 0.0])
    term: Any = diffrax.ODETerm(lambda t, y, damping: _oscillator(y, damping))

    def solve(i: int) -> Any:
        new: Any = diffrax.ODETerm(lambda t, y, args: _oscillator(y, _slope(i)))
        field, args = (term, jnp.float32(_slope(i))) if well else (new, None)
        return diffrax.diffeqsolve(field, diffrax.Tsit5(), 0.0, 5.0, 0.1, start, args).ys

    return solve


def numpyro(well: bool) -> Round:
    import numpyro
    from numpyro import distributions, infer

    def model(y: jax.Array) -> None:
        mean: Any = numpyro.sample("mean", distributions.Normal(0.0, 5.0))
        numpyro.sample("y", distributions.Normal(mean, 1.0), obs=y)

    def samples(key: jax.Array, y: jax.Array) -> jax.Array:
        mcmc = infer.MCMC(infer.NUTS(model), num_warmup=100, num_samples=2000, progress_bar=False)
        mcmc.run(key, y)
        return mcmc.get_samples()["mean"]

    call = jax.jit(samples) if well else samples
    return lambda i: call(jax.random.key(i), 3 + _normal(400, seed=i)).mean()


def blackjax(well: bool) -> Round:
    import blackjax

    y = 3 + _normal(40)

    def chain(key: jax.Array, temperature: Any) -> jax.Array:
        def log_density(mean: jax.Array) -> jax.Array:
            return -((y - mean) ** 2).sum() / (2 * temperature)

        kernel = blackjax.hmc(log_density, 0.05, jnp.ones(1), 8)

        def step(state: Any, key: jax.Array) -> Any:
            state = kernel.step(key, state)[0]
            return state, state.position

        return jax.lax.scan(step, kernel.init(jnp.array([3.0])), jax.random.split(key, 200))[1]

    call = jax.jit(chain) if well else chain
    return lambda i: call(jax.random.key(i), 1 + _slope(i))


PROGRAMS: dict[str, Callable[[bool], Round]] = {
    "optax.radam": functools.partial(optimizer_loop, "radam"),
    "optax.MultiSteps": functools.partial(optimizer_loop, "MultiSteps"),
    "nn.RNN": functools.partial(linen_rnn, False),
    "nn.RNN, gradient": functools.partial(linen_rnn, True),
    "nnx.RNN": functools.partial(nnx_rnn, False),
    "nnx.RNN, gradient": functools.partial(nnx_rnn, True),
    "TrainState sweep": linen_sweep,
    "nnx.jit sweep": nnx_sweep,
    "eqx.filter_jit sweep": equinox_sweep,
    "odeint": odeint,
    "diffrax": diffrax,
    "NumPyro": numpyro,
    "BlackJAX": blackjax,
}
