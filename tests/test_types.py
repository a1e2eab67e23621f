"""mypy sees into JAX and Flax, through `safetrain.jit`, and into the calls that train."""

import pytest

from tests.probes import python

JIT = """
import flax.linen as nn
import jax
import safetrain
from safetrain import nnx

@safetrain.jit
def plain(x: jax.Array, scale: float = 1.0) -> jax.Array: return x * scale

class Model:
    @safetrain.jit(static_argnums=0)
    def predict(self, x: jax.Array) -> tuple[jax.Array, int]: return x, 1

x: jax.Array = plain(jax.numpy.ones(2), scale=2.0)
n: int = Model().predict(x)[1]
compiled: jax.stages.Compiled = plain.lower(x).compile()
layer: nnx.Module = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
deep: nnx.Module = nnx.Repeat([layer], 1)
y: jax.Array = nnx.jit(plain)(x)
nnx.NoSuchLayer()  # wrong
nnx.Linear(2, 2)  # wrong
nnx.jit(plain)(x, size=2)  # wrong
jax.no_such_function()  # wrong
nn.NoSuchLayer()  # wrong
plain(x, size=2)  # wrong
text: str = plain(x)  # wrong
Model().predict("text")  # wrong
safetrain.jit(plain, static_argnum=0)  # wrong
"""

TRAINING = """
import itertools, pathlib
import jax
import numpy as np
import optax as upstream
import safetrain
from safetrain import compile_once, fit, nnx, optax, train_step

Params = dict[str, jax.Array]
Batch = tuple[jax.Array, jax.Array]

def loss(params: Params, batch: Batch) -> jax.Array: return batch[0].mean()
def with_metrics(params: Params, batch: Batch) -> tuple[jax.Array, Params]: return batch[0], params
def with_extras(params: Params, batch: Batch, key: jax.Array, train: bool) -> jax.Array: return key
def with_state(p: Params, batch: Batch, state: Params) -> tuple[jax.Array, Params]: return p[""], p
def of_module(model: nnx.Linear, batch: Batch) -> jax.Array: return model(batch[0]).mean()
def stops(index: int, metrics: dict[str, float], params: Params) -> bool: return True
def watches(index: int, metrics: dict[str, float], params: Params, opt_state: object) -> None: ...
def on_step(step: int, metrics: dict[str, float]) -> None: ...
def tokens(batch: Batch) -> jax.Array: return batch[1].sum()

params, data, tx = {"slope": 0.0}, (np.ones(8), np.ones(8)), optax.adam(0.1)
model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
mesh = jax.make_mesh((1,), ("data",))

result: safetrain.FitResult = fit(loss, params, tx, data)
fit(loss, params, upstream.sgd(0.1), data, 20, 4, False)
fit(loss, params, safetrain.radam(0.02), {"x": data[0]}, epochs=20, batch_size=4, drop_last=True)
fit(loss, params, optax.chain(optax.clip(1.0), tx), [data, data], seed=1, accumulate=2)
fit(loss, params, optax.inject_hyperparams(optax.adam)(0.1), data)
fit(loss, params, optax.MultiSteps(tx, 2), data)
fit(loss, params, upstream.MultiSteps(tx, 2), data)
fit(lambda w, batch: w * batch, 0.0, optax.contrib.schedule_free_sgd(0.5), data[0])
fit(loss, params, tx, data, callback=lambda index, metrics, params: index > 2)
fit(with_extras, params, tx, itertools.repeat(data), steps=25, eval_every=10, on_step=on_step)
fit(with_state, params, tx, data, model_state={"mean": 0.0}, weight_fn=tokens)
fit(with_metrics, params, tx, data, validation_data=data, patience=5, monitor="val_acc", mode="max")
fit(loss, params, tx, data, wrt={"slope": True}, callback=stops, to_host=True, progress=False)
fit(loss, result.params, tx, data, opt_state=result.opt_state, keep_opt_state=True)
fit(loss, params, tx, data, callback=watches, checkpoint_dir="run", checkpoint_every=10)
fit(loss, params, tx, data, checkpoint_dir=pathlib.Path("run"), mesh=mesh, batch_axis="data")
fit(of_module, model, tx, data, wrt=nnx.LoRAParam)
fit(of_module, model, tx, data, wrt=nnx.All(nnx.Param, nnx.PathContains("bias")))
fit(loss, params, "adam", data)  # wrong
fit(loss, params, optax.adam, data)  # wrong
fit(loss, tx, params, data)  # wrong
fit("mse", params, tx, data)  # wrong
fit(loss, params, tx, data, epochs="3")  # wrong
fit(loss, params, tx, data, batchsize=4)  # wrong
fit(loss, params, tx, data, mode="highest")  # wrong
fit(loss, params, tx)  # wrong
result.parameters  # wrong

compiled: upstream.GradientTransformation = compile_once(upstream.adam(0.1))
compile_once(upstream.MultiSteps(tx, 2)).init(params)
fit(loss, params, compile_once(tx), data)
compile_once("adam")  # wrong
compile_once(upstream.adam)  # wrong
compile_once(tx).step(params)  # wrong

step = train_step(loss, tx)
state: safetrain.StepState = step.init(params)
state, metrics = step(state, data)
state, metrics = step(state, (data, state))
count: jax.Array = state.step
train_step(with_state, upstream.MultiSteps(tx, 2), wrt={"slope": True}).init(params, {}, seed=1)
train_step(of_module, compiled, wrt=nnx.LoRAParam).init(model, opt_state=state.opt_state)
train_step(loss, "adam")  # wrong
train_step(tx, loss)  # wrong
train_step(loss, tx, with_respect_to=nnx.Param)  # wrong
step(params, data)  # wrong
step.init(params, seed="1")  # wrong
"""


CALLBACKS_AND_LOSSES = """
import functools
import jax
import numpy as np
import optax
import safetrain
from safetrain import fit

def loss(params: jax.Array, batch: jax.Array) -> jax.Array: return params
def full(p: jax.Array, b: jax.Array, key: jax.Array, *, train: bool) -> tuple[jax.Array, dict]:
    return p, {}
def watch(index: int, metrics: dict[str, float], params: dict, opt_state: tuple) -> bool:
    return True
def no_batch(params: jax.Array) -> jax.Array: return params
def text(params: jax.Array, batch: jax.Array) -> str: return ""

x, tx, log = np.ones(8), optax.adam(0.1), dict[int, dict[str, float]]()
result = fit(loss, 0.0, tx, x, 3, 4, callback=watch, on_step=log.__setitem__)
fit(full, {"w": 0.0}, optax.MultiSteps(tx, 2), [(x, x)], steps=2, weight_fn=lambda b: b[0].sum())
fit(functools.partial(full, train=True), 0.0, safetrain.optax.sgd(0.1), iter([x]), callback=print)
fit(jax.jit(loss), 0.0, optax.chain(tx), x, callback=lambda *args: None, wrt=True)
last: float = result.history["loss"][-1]
step = safetrain.train_step(full, tx)
state, metrics = step(step.init(0.0), x)
safetrain.TrainState.create(apply_fn=None, params=result.params, tx=tx)
fit(loss, 0.0, "adam", x)  # wrong
fit(loss, 0.0, optax.adam, x)  # wrong
fit(loss, 0.0, tx, x, epochs="3")  # wrong
fit(loss, 0.0, tx, x, batchsize=4)  # wrong
fit(loss, 0.0, tx, x, mode="maximum")  # wrong
fit(no_batch, 0.0, tx, x)  # wrong
fit(text, 0.0, tx, x)  # wrong
fit(loss, 0.0, tx, x, callback=loss)  # wrong
safetrain.train_step(tx, loss)  # wrong
step(x, state)  # wrong
safetrain.load_checkpoint(result)  # wrong
safetrain.TrainState.create(apply_fn=None, params=0.0, tx="adam")  # wrong
"""


@pytest.mark.full
@pytest.mark.parametrize(
    "program", [JIT, TRAINING, CALLBACKS_AND_LOSSES], ids=["jit", "training", "losses"]
)
def test_mypy_finds_exactly_the_planted_mistakes(program, tmp_path):
    (tmp_path / "program.py").write_text(program)
    report = python("-m", "mypy", tmp_path / "program.py", check=False).stdout
    found = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    planted = {i for i, line in enumerate(program.splitlines(), 1) if line.endswith("# wrong")}
    assert found == planted, report
