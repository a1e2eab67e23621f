"""The pytest plugin of `tools.upstream_tests`. It installs safetrain, and records each outcome."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

import safetrain
from safetrain._install import state
from tools import views

_outcomes: dict[str, str] = {}
_IS_INSTALLED = bool(os.environ.get("UPSTREAM_TESTS_INSTALL"))
if _IS_INSTALLED:  # Here rather than by the flag, which pytest's own workers would not have.
    safetrain.install()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path)


def pytest_configure() -> None:
    from absl import flags

    flags.FLAGS.mark_as_parsed()


def pytest_collection_modifyitems(items: list[Any]) -> None:
    if _IS_INSTALLED:
        assert state.rebound["jax"], "safetrain has left JAX as it is"
        ours = {id(each.original): each.ours for each in state.rebound.get("optax", ())}
        for module in {item.module for item in items}:
            if module.__name__.startswith("optax."):
                views.redirect(vars(module), ours)


@pytest.fixture(autouse=True)
def _release_programs() -> Iterator[None]:
    """The tests' own programs pile up, until the process has no memory maps left."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 30_000:
        sys.modules["jax"].clear_caches()


def pytest_runtest_logreport(report: Any) -> None:
    has_ended = report.when == "call" or not report.passed
    if has_ended and _outcomes.get(report.nodeid) != "failed":  # A subtest may have failed.
        _outcomes[report.nodeid] = report.outcome


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _outcomes[report.nodeid] = "files not importable"


def pytest_sessionfinish(session: Any) -> None:
    if not hasattr(session.config, "workerinput"):
        session.config.getoption("outcomes").write_text(json.dumps(_outcomes, indent=0))
