"""A case's check is taken late enough to tell a working optimizer from a broken one."""

import importlib

import optax
import pytest

import safetrain
from benchmarks import checks
from benchmarks.spec import Size

BROKEN = {
    "MultiSteps": lambda inner, k: optax.MultiSteps(optax.chain(inner, optax.scale(2.0)), k),
    "radam": lambda rate: optax.radam(rate, threshold=1e9),  # Never rectifies.
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "setting", "optimizer"),
    [
        ("radam_digits", "", "radam"),
        ("wrappers", "MultiSteps", "MultiSteps"),
        ("optimizer_step", "radam, 2 leaves", "radam"),
        ("jitted_step", "radam", "radam"),
        ("jitted_step", "MultiSteps", "MultiSteps"),
    ],
)
def test_a_broken_optimizer_is_noticed(name, setting, optimizer, monkeypatch):
    module = importlib.import_module(f"benchmarks.cases.{name}")

    def checked(variant):
        work = module.build(variant, Size(quick=True), setting)
        for i in range(work.warm_up + (0 if work.check_early else work.steps)):
            result = work.step(i)
        return checks.summarise(work.check(result))

    expected = checked("well")
    assert checks.agree(checked("safetrain_well"), expected, module.CASE.tolerance)
    for namespace in safetrain, safetrain.optax:
        monkeypatch.setattr(namespace, optimizer, BROKEN[optimizer], raising=False)
    assert not checks.agree(checked("safetrain_well"), expected, checks.TF32_TOLERANCE)
