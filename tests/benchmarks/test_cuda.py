"""Every case's jitted programs lower for CUDA, which needs no GPU."""

import importlib

import jax
import pytest

import safetrain
from benchmarks.cases import NAMES
from benchmarks.spec import Size
from safetrain._jax import originals
from safetrain._jax.traces import is_staging

# Other settings of these repeat the same programs at other sizes, or are the Optax table's.
FEW = {"glow_depth": 1, "fit_streamed": 1, "many_leaves": 1, "optax_names": 3}
# These start Python, or rebind `jax.jit` themselves.
NO_JIT_OF_THEIR_OWN = "import_time", "flag_start", "flag_overhead", "flag_operations", "unchanged"
NO_JIT_OF_THEIR_OWN += "flag_calls", "sweep_processes", "sweep_workers"
VARIANTS = {"well", "safetrain", "safetrain_well", "safetrain_remat"}


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in NAMES if name not in NO_JIT_OF_THEIR_OWN])
def test_lowers_for_cuda(name, monkeypatch):
    real_jit, modules, options = jax.jit, [], safetrain.configure_cache()

    class Exporting:
        def __init__(self, fn, **options):
            self.jitted, self.done = real_jit(fn, **options), False

        def __getattr__(self, name):
            return getattr(self.jitted, name)

        def export(self, *args, **kwargs):
            if not self.done and not is_staging():
                exported = jax.export.export(self.jitted, platforms=["cuda"])(*args, **kwargs)
                modules.append(exported.platforms)
                self.done = True

        def __call__(self, *args, **kwargs):
            self.export(*args, **kwargs)
            return self.jitted(*args, **kwargs)

        def lower(self, *args):
            self.export(*args)
            raise StopIteration  # What is compiled ahead of time has no other program.

    module = importlib.import_module(f"benchmarks.cases.{name}")
    monkeypatch.setattr(jax, "jit", Exporting)  # For the upstream variants.
    monkeypatch.setattr(originals, "jit", Exporting)  # For safetrain's.
    try:
        for setting in module.CASE.settings[: FEW.get(name)]:
            for variant in module.CASE.variants.keys() & VARIANTS:
                safetrain.clear_cache()
                modules.clear()
                importlib.reload(module)  # Its module-level functions are jitted on import.
                try:
                    work = module.build(variant, Size(quick=True), setting)
                    work.compile() if work.compile else work.step(0)
                except StopIteration:
                    pass
                unjitted = (name, variant) == ("sequential", "safetrain")
                assert unjitted or ("cuda",) in modules, (setting, variant)
    finally:
        monkeypatch.undo()
        safetrain.configure_cache(**options)
        importlib.reload(module)
        safetrain.clear_cache()
