import importlib
import inspect
import re
import types

import optax as upstream
import pytest

import safetrain
from safetrain import optax
from tests.optimizers.test_table import public
from tests.probes import ROOT, python


def test_importing_starts_no_back_end_and_loads_no_flax():
    code = "import sys; from safetrain import optax, radam; assert 'flax' not in sys.modules\n"
    code += "import safetrain; [getattr(safetrain, name) for name in safetrain.__all__]"
    python("-c", code, JAX_PLATFORMS="none_such")
    planted = python("-c", "import jax; jax.devices()", check=False, JAX_PLATFORMS="none_such")
    assert planted.returncode


def test_no_private_jax_and_no_global_changes():
    for path in (ROOT / "safetrain").rglob("*.py"):
        assert not re.search(r"\._src|clear_caches|config\.update", path.read_text()), path


def test_every_optax_name_has_its_signature_and_docstring():
    for name, theirs in public(upstream):
        module, _, last = f"safetrain.optax.{name}".rpartition(".")
        ours = getattr(importlib.import_module(module), last)
        if isinstance(theirs, types.ModuleType) or ours is theirs:
            continue
        parameters = [inspect.signature(f).parameters.values() for f in (ours, theirs)]
        mine, expected = ([(p.name, p.kind, p.default) for p in ps] for ps in parameters)
        assert mine == expected, name
        assert "radam" in name or ours.__doc__ == theirs.__doc__, name
    assert optax.radam is safetrain.radam
    assert optax.losses.l2_loss is optax.l2_loss
    with pytest.warns(DeprecationWarning, match="dpsgd"):
        assert optax.dpsgd is optax.contrib.dpsgd


@pytest.mark.full
def test_a_new_optax_name_appears_by_itself():
    code = """
import optax
def newest(rate): return optax.scale(rate)
newest.__module__, optax.contrib.newest = "optax.contrib._new", newest
from safetrain.optax.contrib import newest as ours
assert ours(2.0) == ours(2.0) != newest(2.0)
"""
    python("-c", code)


def test_the_stubs_are_current():
    from tools.stubs import stubs

    names = lambda text: set(re.findall(r"(\w+) as\s+\1\b", text))
    for path, text in stubs():
        assert names(text) <= names(path.read_text()), "run `python -m tools.stubs`"


@pytest.mark.full
def test_optaxs_own_tests_can_be_pointed_at_us():
    output = python("-m", "tools.optax_tests", "transforms__combining_test.py").stdout
    assert re.search(r"\b[1-9]\d* of \d+ tests called safetrain", output), output
