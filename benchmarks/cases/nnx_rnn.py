"""`nnx.grad` through an `nnx.RNN`."""

from flax import nnx

from benchmarks.spec import Case, Size, Target, Workload, safetrain
from benchmarks.workloads import mlp

CASE = Case(
    "The gradient of an NNX GRU over 32 time steps",
    {"common": "un-jitted", "well": "nnx.jit", "safetrain": "safetrain.nnx, un-jitted"},
    unit="call",
    targets=(Target("0 compiles a call", "compiles", 0),),
    repeats=2,
    side_by_side=True,
)


def build(variant: str, size: Size, setting: str) -> Workload:
    lib = safetrain.nnx if variant == "safetrain" else nnx
    model = lib.RNN(nnx.GRUCell(16, 32, rngs=nnx.Rngs(0)))
    x = mlp.on_device(mlp.normal(8, 32, 16))
    gradient = lib.grad(lambda model, x: (model(x) ** 2).mean())
    call = nnx.jit(gradient) if variant == "well" else gradient
    steps = size.pick(2, 20 if variant == "common" else 200)
    return Workload(lambda i: call(model, x), steps, check_early=True)
