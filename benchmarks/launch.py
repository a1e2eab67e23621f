"""Run a module of the suite by path, under any interpreter and wherever the suite is installed."""

import importlib.util
import runpy
import sys
from pathlib import Path


def launch(module: str) -> None:
    here = Path(__file__).resolve().parent
    spec = importlib.util.spec_from_file_location("benchmarks", here / "__init__.py")
    assert spec is not None
    sys.modules["benchmarks"] = importlib.util.module_from_spec(spec)
    runpy.run_module(f"benchmarks.{module}", run_name="__main__")


if __name__ == "__main__":
    suite = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != suite]
    if (suite.parent / "safetrain").is_dir():  # A clone measures its own code.
        sys.path.insert(0, str(suite.parent))
    launch(sys.argv.pop(1))
