import re

import jax
import jax.numpy as jnp
import pytest

from tests.probes import (
    assert_same,
    gc_off,
    live_bytes,
    live_programs,
    no_compiles,
    python,
    take_subprocess_fallbacks,
)


def test_compile_probe_sees_a_planted_recompile():
    x = jnp.ones(3)
    with pytest.raises(AssertionError), no_compiles():
        jax.jit(lambda x: x + 1)(x)


def test_byte_probe_sees_an_array_planted_in_a_cycle():
    with gc_off():
        before = live_bytes()
        cycle = [jnp.ones(1000)]
        cycle.append(cycle)
        del cycle
        assert live_bytes() == before + 4000


def test_program_probe_sees_a_planted_program():
    x = jnp.ones(3)
    with gc_off():
        before = live_programs()
        planted = jax.jit(lambda x: x * 7)
        planted(x)
        assert live_programs() == before + 1


@pytest.mark.parametrize("other", [jnp.ones(2) * 1.001, jnp.ones(2, int), [jnp.ones(2)]])
def test_comparison_sees_values_dtypes_and_trees(other):
    with pytest.raises(AssertionError):
        assert_same(jnp.ones(2), other)


PLANTED_FALLBACKS = """
import logging, subprocess, sys
from tests.probes import python, take_subprocess_fallbacks

LOG = "import logging; logging.getLogger('safetrain').warning('planted')"
FAULT = '''
import safetrain
from safetrain._jax import jaxprs
jaxprs.has_only_host_effects = None  # Calling it is a TypeError.
assert safetrain.jit(lambda x: x + 1)(1) == 2
'''

def test_caught_in_this_process():
    exec(LOG)

def test_caught_from_a_real_fault():
    assert "failed to read its equations" in python("-c", FAULT).stderr

def test_caught_with_a_path_of_its_own(tmp_path):
    python("-c", LOG, PYTHONPATH=str(tmp_path))

def test_caught_in_a_grandchild_that_is_killed():
    child = LOG + "; import os; os.kill(os.getpid(), 9)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    subprocess.run([sys.executable, "-c", parent], check=True)

def test_expected():
    python("-c", LOG)
    assert take_subprocess_fallbacks() == ["planted"]

def test_a_notice_from_fit():
    python("-c", LOG.replace("safetrain", "safetrain.fit"))
"""


def test_a_planted_fallback_fails_its_test_in_any_process(tmp_path):
    (tmp_path / "test_planted.py").write_text(PLANTED_FALLBACKS)
    report = python("-m", "pytest", "-p", "tests.conftest", check=False, cwd=tmp_path).stdout
    caught = re.findall(r"^ERROR \S+::(\w+)", report, re.MULTILINE)
    assert caught == re.findall(r"test_caught\w+", PLANTED_FALLBACKS), report
    assert "6 passed, 4 errors" in report
    assert take_subprocess_fallbacks() == ["planted"]  # To this test, that pytest is a subprocess.
