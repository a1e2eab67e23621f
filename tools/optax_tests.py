"""Run the tests in Optax's wheel against `safetrain.optax`: `python -m tools.optax_tests [ARGS]`.

They import private modules, such as `optax._src.alias`. So each file is copied to a temporary
folder, with a line after its imports that swaps those modules for views in which every public
function is ours. ARGS go to pytest. This module is also the plugin that counts calls of our code.
"""

import ast
import collections
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import optax
import pytest

import safetrain.optax  # noqa: F401 (fills `counterparts`)
from safetrain._optimizers import wrappers
from safetrain._optimizers.namespace import counterparts
from tools import views

_REDIRECT = "from tools.optax_tests import redirect; redirect(globals())"
_calls = [0]
_tally: collections.Counter[str] = collections.Counter()


def redirect(namespace: dict[str, Any]) -> None:
    views.redirect(namespace, counterparts)


def _counted(fn: Any) -> Any:
    def counted(*args: Any, **kwargs: Any) -> Any:
        _calls[0] += 1
        return fn(*args, **kwargs)

    return counted


def pytest_configure() -> None:
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    wrappers._call = _counted(wrappers._call)
    wrappers.Init.__call__ = _counted(wrappers.Init.__call__)  # type: ignore[method-assign]


@pytest.fixture(autouse=True)
def _record_our_calls(request: Any) -> Any:
    before = _calls[0]
    yield
    request.node.user_properties.append(("ours", _calls[0] > before))
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 30_000:  # The tests' own jits pile up.
        jax.clear_caches()


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "teardown":
        _tally["ran"] += 1
        _tally["ours"] += dict(report.user_properties).get("ours", False)


def pytest_sessionfinish(session: Any) -> None:
    if not hasattr(session.config, "workerinput"):
        print(f"\n{_tally['ours']} of {_tally['ran']} tests called safetrain.")
        if not _tally["ours"]:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _redirected(source: str) -> str:
    imports = [n for n in ast.parse(source).body if isinstance(n, ast.Import | ast.ImportFrom)]
    lines = source.splitlines()
    lines.insert(imports[-1].end_lineno or 0, _REDIRECT)
    return "\n".join(lines)


def main() -> int:
    package = Path(optax.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        for path in package.rglob("*_test.py"):
            name = "_".join(path.relative_to(package).parts).lstrip("_")
            Path(folder, name).write_text(_redirected(path.read_text("utf-8")), "utf-8")
        command = [sys.executable, "-m", "pytest", "-p", "tools.optax_tests", "-q", *sys.argv[1:]]
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}
        return subprocess.run(command, cwd=folder, env=env, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
