"""The `safetrain-bench` command: `python -m benchmarks`, for an installed package."""

import runpy
from pathlib import Path


def main() -> None:
    package = Path(__file__).parent
    installed, clone = package / "_benchmarks", package.parent / "benchmarks"
    suite = installed if (installed / "launch.py").exists() else clone
    runpy.run_path(str(suite / "launch.py"))["launch"]("__main__")
