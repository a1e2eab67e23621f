"""Run other projects' own tests without and with `safetrain.install()`, and compare the outcomes.

    python -m tools.upstream_tests [optax] [flax] [equinox] [--folder DIR] [-- PYTEST_ARGS]

It fetches the source package of each installed version. The outcomes without safetrain are kept in
DIR, and used again. It fails if a test passes only without, and `CAUSES` does not explain that.
"""

import argparse
import collections
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

# Where each source package has its tests, and the environment that the project runs them in.
PROJECTS = {
    "optax": ("optax", {}),
    "flax": ("tests", {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}),
    "equinox": ("tests", {}),
}
_STORES_A_TRACER = "it stores a tracer, which is a warning, and Flax's tests make warnings errors"
CAUSES = {
    "tests/nnx/mutable_array_test.py::TestVariableRefMode::test_simple_jit": _STORES_A_TRACER,
    "tests/nnx/rngs_test.py::TestRngs::test_rng_trace_level_constraints": _STORES_A_TRACER,
}

Outcomes = dict[str, str]


def fetch(project: str, folder: Path) -> Path:
    """The unpacked source package of the installed version."""
    version = importlib.metadata.version(project)
    source = folder / f"{project}-{version}"
    if not source.exists():
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", str(folder)]
        subprocess.run([*command, "--no-binary", project, f"{project}=={version}"], check=True)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return source


def run(project: str, source: Path, pytest_args: list[str], *, installed: bool) -> Outcomes:
    """Each test's outcome, by its id."""
    tests, environment = PROJECTS[project]
    asked = json.dumps([pytest_args, sys.version, importlib.metadata.version("jax")])
    side = "with" if installed else "without"
    saved = source / f"{side}-{hashlib.sha256(asked.encode()).hexdigest()[:8]}.json"
    if installed or not saved.exists():
        saved.unlink(missing_ok=True)
        options = ["-q", "--continue-on-collection-errors", "-o", f"testpaths={tests}"]
        options += "-p", "tools.upstream_plugin", f"--outcomes={saved}"
        env = {**os.environ, **environment, "PYTHONPATH": str(Path(__file__).parent.parent)}
        env["UPSTREAM_TESTS_INSTALL"] = "1" if installed else ""
        print(f"{source.name}, {side} safetrain: see {saved.with_suffix('.log')}", flush=True)
        with saved.with_suffix(".log").open("w") as log:
            command = [sys.executable, "-m", "pytest", *options, *pytest_args]
            subprocess.run(command, cwd=source, env=env, stdout=log, stderr=log, check=False)
    return json.loads(saved.read_text())


def compare(name: str, without: Outcomes, with_ours: Outcomes) -> bool:
    """Print the counts. Returns whether some tests passed, and every lost one has a cause."""
    for side, outcomes in (("without", without), ("with", with_ours)):
        counts = sorted(collections.Counter(outcomes.values()).items())
        print(f"{name}, {side}: " + ", ".join(f"{count:,} {kind}" for kind, count in counts))
    passed = [test for test, outcome in without.items() if outcome == "passed"]
    lost = sorted(test for test in passed if with_ours.get(test) != "passed")
    for test in lost:
        print(f"  {test}: {CAUSES.get(test, 'NOT EXPLAINED')}")
    return bool(passed) and all(test in CAUSES for test in lost)


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="*", help=f"of {', '.join(PROJECTS)}; by default, all")
    parser.add_argument("--folder", type=Path, default=Path("results", "upstream"))
    options, pytest_args = parser.parse_args(argv[:split]), argv[split + 1 :]
    if unknown := set(options.projects) - set(PROJECTS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(PROJECTS)}")
    verdicts = []
    for project in options.projects or PROJECTS:
        source = fetch(project, options.folder.resolve())
        if not (source / PROJECTS[project][0]).exists():
            print(f"{source.name}: its source package has no tests")
            continue
        both = [run(project, source, pytest_args, installed=side) for side in (False, True)]
        verdicts.append(compare(source.name, *both))
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
