"""The command that runs other projects' tests, on a project of two."""

import importlib.metadata

import pytest

from tests.probes import python

TESTS = """
import jax
def test_sum(): assert jax.jit(lambda x: x + 1)(1) == 2
def test_type(): assert type(jax.jit(abs)).__name__ == "PjitFunction"
"""


@pytest.mark.full
def test_a_test_that_passes_only_without_is_reported(tmp_path):
    for project, tests in [("flax", "tests"), ("equinox", "")]:
        (tmp_path / f"{project}-{importlib.metadata.version(project)}" / tests).mkdir(parents=True)
    next(tmp_path.glob("flax-*")).joinpath("tests/two_test.py").write_text(TESTS)
    done = python(
        "-m", "tools.upstream_tests", "flax", "equinox", "--folder", tmp_path, check=False
    )
    assert "without: 2 passed" in done.stdout and "with: 1 failed, 1 passed" in done.stdout
    assert "test_type: NOT EXPLAINED" in done.stdout and done.returncode == 1
    assert "its source package has no tests" in done.stdout
