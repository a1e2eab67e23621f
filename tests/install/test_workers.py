"""The processes that a flagged process starts have the flag, and are in its report."""

import os
import re
import shlex
import sys
import venv

import pytest

from tests.probes import ROOT, python

FLAG = "-m", "safetrain"
PAGE = (ROOT / "docs" / "sweeps.md").read_text()
STUDY, APP, RAY_LINE, SUBMITIT_LINE = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)
PARENT = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)"
OPTIONS = "from safetrain._install import state as s; print(s.is_installed, s.strict, s.cache)"


def test_descendants_get_the_options_and_no_one_else_does(tmp_path):
    twice_removed = "-c", PARENT, "-c", PARENT, "-c", OPTIONS
    done = python(*FLAG, "--strict", "--cache=here", *twice_removed, cwd=tmp_path)
    assert done.stdout == f"True True {tmp_path / 'here'}\n"
    undone = f"import safetrain; safetrain.uninstall(); {PARENT}"
    assert python(*FLAG, "-c", undone, "-c", OPTIONS).stdout == "False False False\n"
    again = python(*FLAG, "--strict", "-c", PARENT, *FLAG, "-c", OPTIONS)
    assert (again.stdout, again.stderr) == ("True True False\n", "")


def test_a_child_has_its_own_path_and_sitecustomize_and_another_python_no_safetrain(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    venv.create(tmp_path / "other", symlinks=True)
    look = "import sys, sitecustomize as s; print(sys.path, s.__file__, 'safetrain' in sys.modules)"
    for child, has_it in (sys.executable, True), (str(tmp_path / "other/bin/python"), False):
        parent = "-c", PARENT.replace("sys.executable", repr(child)), "-c", look
        plain, ours = (python(*flag, *parent, PYTHONPATH=str(tmp_path)) for flag in ((), FLAG))
        assert (ours.stdout, ours.stderr) == (plain.stdout.replace("False", str(has_it)), "")
        assert ours.stdout.count("customized") == 2


WORK = """
import sys

def work(rate):
    import jax, numpy as np
    from safetrain._install import state
    for length in range(3, 9):
        result = jax.jit(lambda x: x * rate)(np.ones(length, "f"))  # The report lists this line.
    assert np.allclose(result, rate) and state.strict
    return type(jax.jit(abs)).__module__

RATES = 0.2, 0.3, 0.4
if __name__ == "__main__":
"""
POOLS = {
    "multiprocessing": """
    import multiprocessing
    for method, rate in zip(("spawn", "forkserver", "fork"), RATES):
        with multiprocessing.get_context(method).Pool(1) as pool:  # It kills its worker.
            print(pool.apply(work, (rate,)))
""",
    "concurrent": """
    from concurrent.futures import ProcessPoolExecutor
    with ProcessPoolExecutor(1) as pool:
        print(*pool.map(work, RATES))
""",
    "joblib": """
    from joblib import Parallel, delayed
    for rate in RATES:  # Its workers outlive the report.
        print(*Parallel(2)([delayed(work)(rate)]))
""",
    "ray": """
    import ray
    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=10**8)
    print(*ray.get([ray.remote(work).remote(rate) for rate in RATES]))
""",
}


@pytest.fixture
def run(tmp_path):
    """Runs Python in a home of its own, where Ray stays on this machine."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # Or it asks which cloud this is.
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    env.update(HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path), RAY_ADDRESS="local")
    return lambda *args, **more: python(*args, cwd=tmp_path, **env, **more)


def made(done):
    return int(re.search(r"and (\d+) were made", done.stderr)[1])


@pytest.mark.full
@pytest.mark.parametrize("pool", POOLS)
def test_workers_share_the_cache_and_are_reported(pool, run, tmp_path):
    pytest.importorskip(pool)
    (tmp_path / "sweep.py").write_text(WORK + POOLS[pool])
    done = run(*FLAG, "--strict", "--cache", "--report", "sweep.py")
    assert done.stdout.count("safetrain._install.jitted") == 3
    assert made(done) == 6 and "saved about 12 compiles" in done.stderr
    assert re.search(r"sweep.py:8: \d+ (compiles|traces) of <lambda>", done.stderr)


@pytest.mark.full
def test_a_fork_is_not_counted_twice_and_the_report_leaves_no_folder(run, tmp_path):
    code = """
import os, jax
jax.jit(lambda x: -x)(1.0)
if not os.fork():
    from safetrain._install import worker_reports
    worker_reports.send()
    os._exit(0)
os.wait()
"""
    (temporary := tmp_path / "temporary").mkdir()
    done = run(*FLAG, "--report", "-c", code, TMPDIR=str(temporary))
    assert made(done) == 1 and "includes 1 worker." in done.stderr
    assert not os.listdir(temporary)


def command_for(script):
    return shlex.split(re.search(rf"^python (.* {script}.*)", PAGE, re.MULTILINE)[1])


@pytest.mark.full
def test_the_optuna_example(run, tmp_path):
    pytest.importorskip("optuna")
    # Each study draws every width.
    seeded = STUDY.replace("study()", "study(sampler=optuna.samplers.RandomSampler(SEED))")
    for seed in (0, 1):
        (tmp_path / "study.py").write_text(seeded.replace("SEED", str(seed)))
        done = run(*command_for("study.py"))
        assert "'rate'" in done.stdout and (made(done) == 0) == (seed == 1)


@pytest.mark.full
def test_the_hydra_example_with_each_launcher(run, tmp_path):
    pytest.importorskip("hydra")
    (tmp_path / "app.py").write_text(APP)
    done = run(*(command := command_for("app.py")))
    assert len(re.findall(r"^0\.\d+ \d", done.stdout, re.MULTILINE)) == 4 and made(done) > 0
    for launcher in ("basic", "submitit_local"):
        done = run(*command[:6], f"hydra/launcher={launcher}", "+rate=0.02,0.2")
        assert made(done) == 0 and "read from disk" in done.stderr


@pytest.mark.full
def test_the_line_for_a_ray_cluster(run):
    pytest.importorskip("ray")
    start = RAY_LINE.replace("init(", "init(num_cpus=1, include_dashboard=False, ")
    code = (
        f"import ray, safetrain\n{start}\ndef look():\n    {OPTIONS.replace('print', 'return')}\n"
    )
    code += "print(*ray.get(ray.remote(look).remote()))"
    assert "True False True" in run("-c", code).stdout


@pytest.mark.full
def test_the_line_for_submitit(run):
    """Its local executor starts a job with the same command as its SLURM executor."""
    pytest.importorskip("submitit")
    start = SUBMITIT_LINE.replace("slurm_python", "cluster='local', local_python")
    code = f"import submitit, sys\n{start}\ndef look():\n    {OPTIONS.replace('print', 'return')}\n"
    code += "print(*executor.submit(look).result())"
    assert "True False True" in run("-c", code).stdout
