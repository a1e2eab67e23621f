import logging
import os

import pytest

# Before JAX starts. Subprocesses that want one device remove the flag.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tolerances are for float32. Without this, a GPU multiplies in TF32.
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

import jax
from hypothesis import HealthCheck, settings

from tests.optional_nnx import HAS_NNX
from tests.probes import STARTUP, take_subprocess_fallbacks

collect_ignore = [] if HAS_NNX else ["nnx", "differential/test_nnx.py", "layers/test_nnx.py"]

settings.register_profile(
    "quick",
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests too")
    parser.addoption(
        "--installed",
        action="store_true",
        help="in tests/differential, compare upstream with itself under safetrain.install()",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        left_out = [item for item in items if item.get_closest_marker("full")]
        items[:] = [item for item in items if not item.get_closest_marker("full")]
        config.hook.pytest_deselected(items=left_out)
    for item in items:
        if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
            item.add_marker(pytest.mark.skip(reason="JAX sees no GPU"))


@pytest.fixture(autouse=True, scope="session")
def _subprocesses_record_fallbacks(tmp_path_factory):
    """Each Python that a test starts imports `startup/sitecustomize.py`, and so do its children."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
        patch.setenv("SAFETRAIN_TEST_FALLBACKS", str(tmp_path_factory.mktemp("fallbacks")))
        yield


@pytest.fixture(autouse=True)
def _no_fallback_hides_a_fault(caplog):
    """safetrain logs a warning when it falls back through a fault of its own.

    A test that expects a fallback calls `caplog.clear()`, or `take_subprocess_fallbacks()`.
    """
    yield
    records = [r for r in caplog.get_records("call") if r.name == "safetrain"]
    fallbacks = [r.getMessage() for r in records if r.levelno >= logging.WARNING]
    assert fallbacks + take_subprocess_fallbacks() == []


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """The upstream code that the tests compare with leaks, and would run out of memory maps."""
    yield
    with open("/proc/self/maps") if os.path.exists("/proc/self/maps") else open(os.devnull) as maps:
        crowded = sum(1 for _ in maps) > 25_000
    if crowded:
        jax.clear_caches()
