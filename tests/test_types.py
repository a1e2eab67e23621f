"""mypy sees into JAX and Flax, and through `safetrain.jit`."""

import pytest

from tests.probes import python

PROGRAM = """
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


@pytest.mark.full
def test_mypy_finds_exactly_the_planted_mistakes(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    report = python("-m", "mypy", tmp_path / "program.py", check=False).stdout
    found = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    planted = {i for i, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert found == planted, report
