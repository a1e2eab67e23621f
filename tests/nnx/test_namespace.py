import inspect
import pickle

import flax.nnx
import optax
import pytest

from safetrain import nnx
from tests.probes import python


def test_every_name_is_flaxs_own_or_has_its_signature():
    names = [name for name in vars(flax.nnx) if not name.startswith("_")]
    assert set(nnx.__all__) == {*names, "Repeat", "stack_layers", "unstack_layers"}
    changed = {name for name in names if getattr(nnx, name) is not getattr(flax.nnx, name)}
    for name in changed - {"compat"}:
        ours, theirs = getattr(nnx, name), getattr(flax.nnx, name)
        assert inspect.signature(ours) == inspect.signature(theirs), name
        assert pickle.loads(pickle.dumps(ours)) is ours
    classes = {name for name in changed if isinstance(getattr(nnx, name), type)}
    assert classes == {"RNN", "Optimizer", "ModelAndOptimizer"}
    with pytest.warns(DeprecationWarning):
        assert nnx.VariableState is nnx.Variable
    with pytest.raises(TypeError, match="static_argnum"):
        nnx.jit(abs, static_argnum=0)


def test_submodules_can_be_imported():
    from safetrain.nnx.compat import jit
    from safetrain.nnx.nn.linear import Linear

    assert Linear is flax.nnx.Linear and jit.func is nnx.jit


@pytest.mark.full
def test_a_new_flax_name_appears_by_itself():
    python("-c", "import flax.nnx; flax.nnx.Newest = 1; from safetrain.nnx import Newest")


def test_our_classes_and_flaxs_mix():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    ours, theirs = (lib.Optimizer(model, optax.adam(0.1), wrt=nnx.Param) for lib in (nnx, flax.nnx))
    assert isinstance(ours, flax.nnx.Optimizer) and isinstance(theirs, nnx.Optimizer)
    assert isinstance(nnx.ModelAndOptimizer(model, optax.sgd(0.1)), nnx.Optimizer)
    assert not isinstance(theirs, nnx.ModelAndOptimizer | nnx.RNN)

    class Mine(nnx.Optimizer[nnx.Linear]):
        pass

    assert not isinstance(theirs, Mine)
    ours.update(model, nnx.state(model))
    nnx.update(theirs, nnx.state(ours))
    assert theirs.step[...] == 1
